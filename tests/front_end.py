"""A front end's output processor, linked to a `Driver` by queues of pickles that move only when they are told to."""

import pickle
from collections import deque

from router.frontend.outputs import OutputProcessor
from router.link.messages import End, Mask, Park, Submit
from router.link.packing import TokenLists, unpack
from router.sessions.table import Session

TOKEN_LISTS = TokenLists(300)


class FrontEnd:
    def __init__(self, driver, drafter=lambda request: None):
        """`drafter` makes one for the router's copy of a request."""
        self.outputs = OutputProcessor(lambda: self.driver.now)
        self.drafter = drafter
        self.link(driver)

    def link(self, driver):
        """What was on its way over the old link is lost."""
        self.driver, self.session = driver, Session()
        self.to_router, self.to_front_end = deque(), deque()
        self.outputs.on_link_lost()

    def send(self):
        self.outputs.fill_masks()
        if commands := self.outputs.take_commands():
            self.to_router.append(pickle.dumps(commands))
        self.driver.table.collect()
        if self.session.updates:
            self.to_front_end.append(pickle.dumps(self.session.updates))
            self.session.updates = []

    def deliver_to_front_end(self):
        if self.to_front_end:
            self.outputs.on_updates(pickle.loads(self.to_front_end.popleft()))

    def deliver_to_router(self):
        table = self.driver.table
        for command in pickle.loads(self.to_router.popleft()) if self.to_router else ():
            if isinstance(command, Submit):
                requests = unpack(command.requests, TOKEN_LISTS, self.driver.now)
                for request in requests.values():
                    request.drafter = self.drafter(request)
                table.add(self.session, requests, command.resume_key, command.is_new)
            else:
                {Mask: table.set_mask, End: table.end, Park: table.park}[type(command)](self.session, command)

    def exchange(self):
        """Until both sides have heard everything."""
        while self.send() or self.to_router or self.to_front_end:
            self.deliver_to_front_end()
            self.deliver_to_router()

    def run(self, until=lambda: False):
        while self.exchange() or (not until() and self.driver.turn()):
            pass
