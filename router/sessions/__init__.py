"""The router's books on front ends' requests. Plain Python, as scheduling is."""
