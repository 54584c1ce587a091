"""How a step travels over the local sockets."""

import msgspec


class Envelope(msgspec.Struct, array_like=True, frozen=True):
    """A step on its way along a route and back to the router."""

    step_id: int
    hops: list[tuple[str, bytes]]  # each remaining hop's address and its pickled `Step`
    reply_to: str  # the router's address
    output: bytes | None = None  # the previous hop's pickled `Output`
    error: bytes | None = None  # the pickled exception of a hop that failed
    follows: int = 0  # it waits at its last hop for this step's samples, and only then sets out for the first
    leads: bool = False  # it may get a follower, for which its last hop keeps the samples


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Envelope).decode
