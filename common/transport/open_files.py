"""The limit on open files, which is often 1,024: too few for a large federation."""

import resource

# A socket, another while it reconnects, and two pipes where the client is a child process.
_PER_CLIENT, _SPARE = 4, 256


def allow_open_files(clients: int) -> int:
    """Raise this process's limit as far as it may, and say how many clients it has room for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _PER_CLIENT * clients + _SPARE
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return (allowed - _SPARE) // 2
