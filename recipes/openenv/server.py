"""Serves an OpenEnv environment on loopback, to many episodes at once. It runs in OpenEnv's own Python."""

import argparse
import os
import pkgutil
import resource

# These are read when gradio, the Hugging Face hub and FastMCP are imported, which OpenEnv does.
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("environment", "action", "observation"):
        parser.add_argument(name, help=f"the {name}'s class, as MODULE:NAME")
    parser.add_argument("--sessions", type=int, default=100_000, help="how many episodes it admits at once")
    given = parser.parse_args()
    os.environ.update(QUIET)
    try:
        classes = [pkgutil.resolve_name(name) for name in (given.environment, given.action, given.observation)]
    except (ImportError, AttributeError, ValueError) as error:
        parser.error(f"{error}; install it in this Python, or put its file beside server.py")
    if given.sessions > 1 and not getattr(classes[0], "SUPPORTS_CONCURRENT_SESSIONS", True):
        parser.error(
            f"{given.environment} admits one episode at a time; if its instances share no state, set "
            "SUPPORTS_CONCURRENT_SESSIONS = True on it, and otherwise pass --sessions 1"
        )

    import uvicorn
    from openenv.core.env_server import create_fastapi_app

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each session holds a socket
    app = create_fastapi_app(*classes, max_concurrent_envs=given.sessions)
    # Without pings, a session outlasts a job that is suspended.
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]), log_level="warning", ws_ping_interval=None)


if __name__ == "__main__":
    main()
