"""An AF_RDS program that moves one batch of numbered messages for each SIGUSR1.

A test can so decide which queue each batch is in. It exits after the last batch.
usage: batches.py send|receive ADDRESS PEER PORT BATCHES
"""

import random
import signal
import socket
import sys

# Three batches fit the default buffers.
SIZES = [0, 1, 7, 8, 64, 64, 64, 4095, 4096, 4097, 70_000, 200_000, 33]


def main() -> None:
    role, address, peer, port, batches = sys.argv[1:]
    other = (peer, int(port))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    with socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET) as rds:
        rds.bind((address, int(port)))
        print("batches done: 0", flush=True)
        contents = random.Random(port)
        for batch in range(1, int(batches) + 1):
            signal.sigwait([signal.SIGUSR1])
            for size in SIZES:
                message = contents.randbytes(size)
                if role == "send":
                    rds.sendto(message, other)
                elif rds.recvfrom(1 << 20) != (message, other):
                    sys.exit(f"the message of {size} bytes in batch {batch} is not the one sent")
            print(f"batches done: {batch}", flush=True)


if __name__ == "__main__":
    main()
