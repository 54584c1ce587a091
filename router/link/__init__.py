"""What passes between a front end and the router, and how it travels."""
