"""Whether a reply answers for an error in the reward or environment that was given it."""

_UNAVAILABLE = (429, 502, 503, 504)


def is_blameless(error: BaseException) -> bool:
    """Only where a server was away or busy. HTTP clients tell that by a status, or by the cause of their own error.

    A broken pipe doesn't count, nor a reset among the causes: a reply's program can do both by exiting.
    """
    if isinstance(error, ConnectionError):
        return not isinstance(error, BrokenPipeError)
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    holders = (holder for link in chain for holder in (link, getattr(link, "response", None)))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code"))
    return any(isinstance(link, ConnectionRefusedError) for link in chain) or any(x in _UNAVAILABLE for x in statuses)
