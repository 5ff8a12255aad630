"""Asking a tool that may be missing, or may hang."""

import asyncio
import contextlib


async def tool_output(*argv: str, timeout_s: float) -> str | None:
    """None unless it succeeds in time."""
    quiet = asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=quiet, stdout=asyncio.subprocess.PIPE, stderr=quiet
        )
    except OSError:
        return None
    try:
        async with asyncio.timeout(timeout_s):
            output, _ = await process.communicate()
    except TimeoutError:
        return None
    finally:
        # No wait follows: inside the driver, not even SIGKILL ends it.
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    return output.decode(errors="replace") if process.returncode == 0 else None
