"""An audit hook that blocks and records this process's socket calls to non-loopback hosts."""

import contextlib
import os
import sys

_LOOPBACK_HOSTS = (None, "127.0.0.1", "::1", "localhost")
_LOOKUP_EVENTS = "socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"
_SEND_EVENTS = "socket.connect", "socket.sendto", "socket.sendmsg"
_callbacks = []


def _audit_socket_event(event, arguments):
    if not _callbacks or event not in (*_LOOKUP_EVENTS, *_SEND_EVENTS):
        return
    target = arguments[event in _SEND_EVENTS]
    host, port = target[:2] if isinstance(target, tuple) else (target, None)
    host = host.decode() if isinstance(host, bytes) else host
    if host not in _LOOPBACK_HOSTS:
        _callbacks[-1](host)
        raise OSError(f"the test refuses to contact {host}")
    if port:
        _callbacks[-1](port)


sys.addaudithook(_audit_socket_event)


@contextlib.contextmanager
def restrict_to_loopback(on_contact):
    """Block other hosts. Call `on_contact` with each loopback port used and each host blocked."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    _callbacks.append(on_contact)
    try:
        yield
    finally:
        _callbacks.pop()
