"""A whole round with four client processes that do no work, over TLS, and the server's memory.

Each contender's server and clients are this file, run with their role as the first argument.
"""

import json
import queue
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from timing import free_port, in_process, result_of

from fedsieve.common.transport.authority import Authority
from fedsieve.common.transport.certificates import Bundle

CLIENTS, CHUNK = 4, 2**20
SIZES = {100_000: 200, 10_000_000: 8}


def resident_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1024


def ours_server(address, certificates, size, rounds, stamp):
    import torch
    from flwr.app import ArrayRecord, ConfigRecord

    from fedsieve.server import GrpcGrid, Sieve, TrustedGradient

    torch.set_num_threads(1)
    model = torch.nn.Linear(size // 100, 100, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    strategy = TrustedGradient(model, optimizer, rule=Sieve(1), min_clients=CLIENTS)
    with GrpcGrid(address, certificates) as grid:
        stamp()
        arrays = ArrayRecord(model.state_dict())
        for number in range(1, rounds + 1):
            replies = grid.send_and_receive(
                strategy.configure_train(number, arrays, ConfigRecord(), grid)
            )
            arrays, _ = strategy.aggregate_train(number, replies)
            assert arrays
            stamp()


def ours_client(address, certificates, gradient):
    from flwr.app import Message, MetricRecord
    from flwr.clientapp import ClientApp

    from fedsieve.client import connect
    from fedsieve.common.protocol.messages import arrays_of, pack

    app = ClientApp()

    @app.train()
    def train(message, context):
        assert len(arrays_of(message.content)["trainable"]) == len(gradient)
        content = pack(arrays={"gradient": gradient})
        content["metrics"] = MetricRecord({"num-examples": 32})
        return Message(content, reply_to=message)

    connect(app, address, certificates)


def flower_server(address, certificates, size, rounds, stamp):
    import flwr

    bundle = Bundle.read(certificates)
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(size, np.float32)]),
        evaluate_fn=lambda *_: stamp(),
    )
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(rounds),
        strategy=strategy,
        certificates=(bundle.authority, bundle.certificate, bundle.key),
    )


def flower_client(address, certificates, gradient):
    import flwr

    class Idle(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return [gradient], 32, {}

    root = Bundle.read(certificates).authority
    flwr.client.start_client(
        server_address=address, client=Idle().to_client(), root_certificates=root
    )


def raw_server(address, certificates, size, rounds, stamp):
    """Bytes there and back, into buffers that exist already."""
    weights, barrier = chunks_of(np.zeros(size, np.float32)), threading.Barrier(CLIENTS, stamp)
    finished = threading.Semaphore(0)

    def exchange(incoming, context):
        buffer = memoryview(bytearray(4 * size))
        for _ in range(rounds):
            barrier.wait()
            yield from weights
            receive(incoming, buffer)
        barrier.wait()
        finished.release()

    handlers = {"Exchange": grpc.stream_stream_rpc_method_handler(exchange)}
    server = grpc.server(
        ThreadPoolExecutor(CLIENTS), [grpc.method_handlers_generic_handler("Raw", handlers)]
    )
    bundle = Bundle.read(certificates)
    server.add_secure_port(address, grpc.ssl_server_credentials([(bundle.key, bundle.certificate)]))
    server.start()
    for _ in range(CLIENTS):
        finished.acquire()
    server.stop(1).wait()


def raw_client(address, certificates, gradient):
    credentials = grpc.ssl_channel_credentials(Bundle.read(certificates).authority)
    outgoing, chunks = queue.SimpleQueue(), chunks_of(gradient)
    method = grpc.secure_channel(address, credentials).stream_stream("/Raw/Exchange")
    incoming = method(iter(outgoing.get, None), wait_for_ready=True)
    buffer = memoryview(bytearray(gradient.nbytes))
    while receive(incoming, buffer):
        for chunk in chunks:
            outgoing.put(chunk)


def chunks_of(array):
    data = array.tobytes()
    return [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]


def receive(incoming, buffer):
    for start in range(0, len(buffer), CHUNK):
        if (chunk := next(incoming, None)) is None:
            return False
        buffer[start : start + len(chunk)] = chunk
    return True


def play(role, address, certificates, size, rounds):
    bytes(2**24)  # freeing a large block, as any real run has, makes malloc keep smaller ones
    if role.endswith("client"):
        return globals()[role](address, Path(certificates), np.random.rand(int(size)).astype("f4"))
    stamps, memory = [], []

    def stamp():
        stamps.append(time.perf_counter())
        memory.append(resident_mib("VmRSS:"))

    globals()[role](address, Path(certificates), int(size), int(rounds), stamp)
    ms = 1000 * statistics.median(np.diff(stamps[2:]))
    return print(json.dumps({"ms": ms, "mib": resident_mib("VmHWM:") - memory[0]}))


def measure(name: str, size: int, rounds: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        authority, address = Authority.create(Path(folder)), f"127.0.0.1:{free_port()}"
        server = in_process(
            "rounds.py", f"{name}_server", address, authority.folder / "server", size, rounds
        )
        time.sleep(3)  # Flower's client does not retry
        clients = [
            in_process(
                "rounds.py", f"{name}_client", address, authority.issue_client(f"c{i}"), size, 0
            )
            for i in range(CLIENTS)
        ]
        try:
            return result_of(server)
        finally:
            for client in clients:
                client.kill()
                client.communicate()


def main() -> None:
    for size, rounds in SIZES.items():
        found = {name: measure(name, size, rounds) for name in ("ours", "flower", "raw")}
        print(f"{size:,}:", ", ".join(f"{name} {r['ms']:.1f} ms" for name, r in found.items()))
        print(f"  peak over imports and model: {found['ours']['mib']:.0f} MiB;", end=" ")
        print(f"the gradients take {CLIENTS * size / 2**18:.0f} MiB", flush=True)


if __name__ == "__main__":
    play(*sys.argv[1:])
