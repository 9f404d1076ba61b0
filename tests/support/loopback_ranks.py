"""Several ranks on 127.0.0.1, started as mlx.launch starts them but keeping each exit status."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def mlxq_command(*arguments):
    return [sys.executable, "-m", "mlxq", *map(str, arguments)]


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


@contextlib.contextmanager
def started_ranks(commands):
    """One running process for each command, in order of rank. None outlives the block."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        hostfile = Path(folder) / "hosts.json"
        hostfile.write_text(json.dumps([[address] for address in free_addresses(len(commands))]))
        processes = []
        for rank, command in enumerate(commands):
            process = subprocess.Popen(
                command,
                env=os.environ | {"MLX_HOSTFILE": str(hostfile), "MLX_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def finish(process, timeout=180):
    out, err = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run_commands(commands):
    """Run one command on each rank, and return their CompletedProcess in order of rank."""
    with started_ranks(commands) as processes:
        return [finish(process) for process in processes]


def run_ranks(count, *arguments):
    """Run the same `mlxq` command line on `count` ranks."""
    return run_commands([mlxq_command(*arguments)] * count)
