"""The ``ray`` command, without the servers that a private Ray does not use. No option turns them off."""

from typing import Any

from ray._private import services
from ray._private.node import Node
from ray.scripts.scripts import main

_start_process = services.start_ray_process


def _with_jobs_and_logs_only(command: list[str], process_type: str, *others: Any, **options: Any) -> Any:
    # Each of the dashboard's other modules is a process that imports Ray, and the start waits for them all.
    # NodeHead records which node is the head, where jobs run.
    if process_type == "dashboard":
        command = [*command, "--modules-to-load=JobHead,NodeHead,StateHead"]
    return _start_process(command, process_type, *others, **options)


if __name__ == "__main__":
    services.start_ray_process = _with_jobs_and_logs_only
    # The server for ray://. On a busy machine it ends all of Ray.
    Node.start_ray_client_server = lambda node: None
    main()
