"""A script that gives up all that generated code doesn't need, and then runs that code.

`sandbox.py` starts it. It imports nothing of raymerge's, so that it starts at once.
"""

import errno
import fcntl
import json
import os
import resource
import sys
import time

_HARMLESS_CALLS = """
    access brk clock_getres clock_gettime clock_nanosleep close dup dup2 dup3 exit exit_group
    faccessat faccessat2 fstat futex getcwd getdents64 getegid geteuid getgid getpid getrandom
    getrusage gettid gettimeofday getuid lseek lstat madvise mmap mprotect mremap munmap nanosleep
    newfstatat pread64 read readlink readlinkat rseq rt_sigaction rt_sigprocmask rt_sigreturn
    sched_getaffinity sched_yield set_robust_list sigaltstack stat statx sysinfo times uname write
""".split()  # noqa: SIM905
_CLONE_THREAD = 0x10000
_CHANGES_A_FILE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_OPEN_FILES = 64


def confine(seconds: int, memory_bytes: int) -> None:
    """Make every system call fail that isn't named here: no socket, process, signal or write."""
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(call: str, *conditions: seccomp.Arg) -> None:
        rules.add_rule(seccomp.ALLOW, call, *conditions)

    for call in _HARMLESS_CALLS:
        allow(call)
    allow("open", seccomp.Arg(1, seccomp.MASKED_EQ, _CHANGES_A_FILE, 0))
    allow("openat", seccomp.Arg(2, seccomp.MASKED_EQ, _CHANGES_A_FILE, 0))
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL):
        allow("fcntl", seccomp.Arg(1, seccomp.EQ, command))
    allow("clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    # A filter can't see clone3's flags. On this error, the C library falls back to clone.
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    for limit, maximum in (
        (resource.RLIMIT_CPU, seconds + round(time.process_time())),
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (maximum, maximum))
    rules.load()


def main() -> None:
    order = json.load(sys.stdin)
    sys.path[:] = order["path"]
    report, nowhere = os.dup(1), os.open(os.devnull, os.O_RDWR)
    confine(order["seconds"], order["memory_bytes"])
    for stream in range(3):
        os.dup2(nowhere, stream)
    write, leave = os.write, os._exit
    write(report, order["started"].encode())
    try:
        # Not `__main__`, so that a demonstration after the function stays unrun.
        module = sys.modules["candidate"] = type(sys)("candidate")
        exec(order["program"], vars(module))
        write(report, order["ended"].encode())
    finally:
        leave(0)


if __name__ == "__main__":
    main()
