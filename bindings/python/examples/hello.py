"""A server and its client in one program. It needs a running rdsd.

usage: hello.py [ADDRESS]
"""

import sys

import rdsd

host = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1"

with rdsd.Socket((host, 0), timeout=5) as server, rdsd.Socket((host, 0), timeout=5) as client:
    client.set_expiry(2.0)
    client.set_notices(undelivered=True)
    client.sendto(b"hello", server.getsockname())

    question, sender = server.recvfrom()
    server.sendto(question.upper(), sender)
    print("the server says", client.recvfrom()[0].decode())

    server.close()
    client.sendto(b"anyone?", server.getsockname())
    print(client.receive())
