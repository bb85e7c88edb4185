"""Confinement by the Linux kernel, with no privilege and no library.

Landlock decides which files may be opened. A seccomp filter refuses every system call that computing does not need.
Neither can be undone, and both bind root.

No library is used, for three reasons. The `landlock` package has only development releases, `pyseccomp` was last
released in 2021, and the fork server runs without site-packages, so it could import neither.
"""

import ctypes
import errno
import os
import signal
import stat
import struct
import sys

_libc = ctypes.CDLL(None, use_errno=True)

_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 1, 1 << 2, 1 << 3
_EVERY_FILE_RIGHT = (1 << 13) - 1  # These are Landlock 1's rights. The filter refuses what later versions added.

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38
_CLONE_THREAD = 0x10000
_F_SETFL = 4

_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)

# Each system call has its numbers in the order of _MACHINES.
# fmt: off
ALLOWED = {
    "read": (0, 63), "write": (1, 64), "close": (3, 57), "lseek": (8, 62), "pread64": (17, 67), "readv": (19, 65),
    "writev": (20, 66), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24), "getdents64": (217, 61),
    "stat": (4, None), "fstat": (5, 80), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "getcwd": (79, 17), "poll": (7, None), "ppoll": (271, 73), "select": (23, None), "pselect6": (270, 72),
    "mmap": (9, 222), "mprotect": (10, 226), "munmap": (11, 215), "brk": (12, 214), "mremap": (25, 216),
    "madvise": (28, 233), "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132), "alarm": (37, None), "setitimer": (38, 103), "pause": (34, None),
    "nanosleep": (35, 101), "clock_nanosleep": (230, 115), "clock_gettime": (228, 113), "clock_getres": (229, 114),
    "gettimeofday": (96, 169), "time": (201, None), "times": (100, 153), "getrusage": (98, 165),
    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "getpid": (39, 172), "gettid": (186, 178), "getppid": (110, 173),
    "getuid": (102, 174), "geteuid": (107, 175), "getgid": (104, 176), "getegid": (108, 177), "uname": (63, 160),
    "getrandom": (318, 278), "restart_syscall": (219, 128), "exit": (60, 93), "exit_group": (231, 94),
}
CHECKED = {
    "open": (2, None), "openat": (257, 56), "fcntl": (72, 25), "prlimit64": (302, 261), "clone": (56, 220),
    "clone3": (435, 435),
}
# fmt: on

_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x45, 0x06
# An instruction holds the operation, how many to skip if true, how many to skip if false, and the operand.
_Instruction = tuple[int, int, int, int]
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.EPERM)
_NOT_IMPLEMENTED = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)
_KILL = (_RETURN, 0, 0, 0x80000000)


def drop_privileges() -> None:
    """Give up root's capabilities and any way to gain more, and write no core dumps."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_DUMPABLE, 0)
    _check("capset", _libc.capset(ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24)))


def end_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def restrict_files(readable: list[str], listable: list[str]) -> None:
    """From now on this process and its children can read only what is under `readable`, and write nothing."""
    ruleset = _syscall("Landlock", _LANDLOCK_CREATE_RULESET, struct.pack("Q", _EVERY_FILE_RIGHT), 8, 0)
    rules = [(path, _READ_FILE | _READ_DIR) for path in readable] + [(path, _READ_DIR) for path in listable]
    for path, rights in [*rules, (os.devnull, _READ_FILE | _WRITE_FILE)]:
        target = os.open(path, os.O_PATH)
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            rights &= ~_READ_DIR
        _syscall("Landlock", _LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, target), 0)
        os.close(target)
    _syscall("Landlock", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


class SystemCallFilter:
    """The filter is built once, and installed in each process that is about to run a program."""

    def __init__(self, read_only: bool = False) -> None:
        """Where nothing else guards the files, `read_only` refuses to open any for writing."""
        machine = os.uname().machine
        if machine not in _MACHINES or sys.maxsize < 2**32:
            raise OSError(f"seccomp: there is a filter only for 64-bit Python on {' and '.join(_MACHINES)}")
        program = filter_program(machine, read_only)
        self._instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        self._program = struct.pack("HP", len(program), ctypes.addressof(self._instructions))

    def install(self) -> None:
        _prctl(_PR_SET_SECCOMP, 2, self._program)


def filter_program(machine: str, read_only: bool = False) -> list[_Instruction]:
    """Build classic BPF over `seccomp_data`: the call's number is at 0, the architecture at 4, arguments from 16."""

    def argument(index: int) -> _Instruction:
        return _LOAD, 0, 0, 16 + 8 * index

    def no_hidden_truncation(flags: int) -> list[_Instruction]:
        # Before its third version, Landlock lets a file be emptied by an open that does not ask to write.
        return [
            argument(flags),
            (_IF_ANY_BIT, 0, 2, os.O_TRUNC),
            (_AND, 0, 0, 3),
            (_IF_EQUAL, 0, 1, os.O_WRONLY),
            _ALLOW,
            _REFUSE,
        ]

    def only_reading(flags: int) -> list[_Instruction]:
        writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
        return [argument(flags), (_IF_ANY_BIT, 1, 0, writing), _ALLOW, _REFUSE]

    opening = only_reading if read_only else no_hidden_truncation
    # A program may not lock files, signal others through fcntl, change others' limits, or clone anything but a thread.
    checks = {
        "open": opening(1),
        "openat": opening(2),
        "fcntl": [argument(1), (_IF_ABOVE, 1, 0, _F_SETFL), _ALLOW, _REFUSE],
        "prlimit64": [argument(0), (_IF_EQUAL, 0, 1, 0), _ALLOW, _REFUSE],
        "clone": [argument(0), (_IF_ANY_BIT, 0, 1, _CLONE_THREAD), _ALLOW, _REFUSE],
        "clone3": [_NOT_IMPLEMENTED],  # Its flags cannot be seen from here. The C library falls back to clone.
    }
    column = _MACHINES.index(machine)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _AUDIT_ARCH[column]), _KILL, (_LOAD, 0, 0, 0)]
    for name, numbers in CHECKED.items():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, len(checks[name]), number), *checks[name]]
    allowed = [number for numbers in ALLOWED.values() if (number := numbers[column]) is not None]
    program += [(_IF_EQUAL, len(allowed) - index, 0, number) for index, number in enumerate(allowed)]
    return [*program, _REFUSE, _ALLOW]


def _prctl(option: int, *arguments: int | bytes) -> None:
    _check(f"prctl({option})", _libc.prctl(option, *_words((*arguments, 0, 0, 0)[:4])))


def _syscall(name: str, *arguments: int | bytes) -> int:
    return _check(name, _libc.syscall(*_words(arguments)))


def _words(arguments: tuple[int | bytes, ...]) -> list[ctypes.c_long | bytes]:
    return [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]


def _check(name: str, result: int) -> int:
    if result < 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
