"""With this folder on PYTHONPATH, Python and its children can reach only this machine."""

import sys

LOCAL = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0")


def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOCAL:
        raise OSError(f"This test is offline, and may not reach {host}.")


sys.addaudithook(refuse_the_network)
