"""Cut a process off, so that a rerun in it sends nothing and changes nothing.

1. It has no input and no output.
2. Python's writes go to copies (`observe/files.py`), and its sockets reach only each other.
3. Linux enforces both for C code too. With namespaces, the process gets a network and a `/dev/shm`
   of its own, and every mount is read-only. Where they are forbidden, as in most containers, a
   seccomp filter refuses network sockets. In both cases Landlock refuses changes to files.
4. Only inside those namespaces may the program start another program.
"""

import ctypes
import logging
import os
import platform
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# From Linux's headers
_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_SET_SECCOMP, _NO_NEW_PRIVILEGES = 22, 38
_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
# Landlock's rights by the version that added them: to write, make and remove; to move; to
# truncate; to connect to a socket's path.
_RIGHTS = {1: 0b1_1111_1111_0010, 2: 1 << 13, 3: 1 << 14, 9: 1 << 16}

refused_addresses: list[object] = []


def silence(keep: list[int]) -> None:
    """Point every inherited descriptor at the null device, except those to keep (rule 1)."""
    nothing = os.open(os.devnull, os.O_RDWR)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    for descriptor in {0, 1, 2, *map(int, os.listdir("/dev/fd"))} - {*keep, nothing}:
        os.dup2(nothing, descriptor)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    logging.disable()


def isolate(folder: Path, temporary: Path) -> bool:
    """Cut off the network, and leave only `folder` writable (rules 2 and 3).

    Returns True if it got namespaces, which also confine any program that it starts (rule 4).
    """
    sys.dont_write_bytecode = True
    tempfile.tempdir = str(temporary)
    os.environ.update(
        TMPDIR=str(temporary),
        TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
        TRITON_CACHE_DIR=str(folder / "triton"),
        MPLBACKEND="agg",  # or `plt.show()` would wait for someone
        HF_HUB_OFFLINE="1",  # these two would retry for minutes
        WANDB_MODE="disabled",
        TORCHELASTIC_USE_AGENT_STORE="False",  # torchrun's store is out of reach
    )
    _refuse_in_python(folder)
    if sys.platform != "linux":
        return False
    with suppress(OSError):  # if memory runs out, Linux should kill a rerun first
        Path("/proc/self/oom_score_adj").write_text("1000")
    has_namespaces = _enter_namespaces(folder)
    _libc("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if not has_namespaces:
        _refuse_network_sockets()
    _lock_files([str(folder), "/dev", "/proc"])
    return has_namespaces


def _refuse_in_python(folder: Path) -> None:
    """Make Python's sockets refuse every address outside the folder (rule 2).

    A DataLoader's workers pass their tensors through sockets inside it.
    """

    def guarded(original: Callable[..., Any], position: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            address = args[position] if args else None
            if not (isinstance(address, str) and address.startswith(str(folder))):
                refused_addresses.append(address)
                raise PermissionError("a rerun has no network")
            return original(*args, **kwargs)

        return call

    for name in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, guarded(getattr(socket.socket, name), -1))
    socket.getaddrinfo = guarded(socket.getaddrinfo, 0)


def _enter_namespaces(folder: Path) -> bool:
    import fcntl

    user, group = os.geteuid(), os.getegid()
    try:
        try:
            _libc("unshare", _NEW_MOUNTS | _NEW_NETWORK)
        except PermissionError:  # anyone but root needs a new user namespace too
            _libc("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_NETWORK)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket() as control:  # bring up the loopback, for torch.distributed
            fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))
        _libc("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
        _libc("mount", bytes(folder), bytes(folder), None, _BIND, None)
        # Old files in /dev/shm can be read, and what is written there stays in this namespace.
        (memory := folder / "shm").mkdir()
        _libc("mount", b"tmpfs", bytes(memory), b"tmpfs", 0, None)
        for name in ("upper", "work"):
            (memory / name).mkdir()
        layers = f"lowerdir=/dev/shm,upperdir={memory}/upper,workdir={memory}/work"
        _set_read_only(b"/", True)
        for path in (bytes(folder), b"/proc"):
            _set_read_only(path, False)
        _libc("mount", b"overlay", b"/dev/shm", b"overlay", 0, os.fsencode(layers))
    except OSError:
        with suppress(OSError):  # or the workers of a DataLoader would have no shared memory
            _set_read_only(b"/dev/shm", False)
        return False
    return True


def _set_read_only(path: bytes, is_read_only: bool) -> None:
    change = struct.pack("4Q", is_read_only, not is_read_only, 0, 0)
    with_submounts = 0x8000 * (path != b"/proc")
    _libc("syscall", _MOUNT_SETATTR, -1, path, with_submounts, change, len(change))


def _refuse_network_sockets() -> None:
    if (socket_call := _SOCKET_CALL.get(platform.machine())) is None:
        return
    load, skip_if_equal, give = 0x20, 0x15, 0x06
    steps = [
        (load, 0, 0, 0),  # the system call
        (skip_if_equal, 0, 3, socket_call),
        (load, 0, 0, 16),  # its first argument
        (skip_if_equal, 1, 0, socket.AF_UNIX),
        (give, 0, 0, 0x50001),  # EPERM
        (give, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    with suppress(OSError):
        _libc("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def _lock_files(free: list[str]) -> None:
    with suppress(OSError):  # Landlock came with Linux 5.13, and may be switched off
        version = _libc("syscall", _LANDLOCK_CREATE, None, 0, 1)
        rights = sum(bits for since, bits in _RIGHTS.items() if since <= version)
        scopes = 0b11 * (version >= 6)  # no signal and no abstract socket reaches outside
        rules = _libc("syscall", _LANDLOCK_CREATE, struct.pack("3Q", rights, 0, scopes), 24, 0)
        for folder in free:
            rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
            _libc("syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
        _libc("syscall", _LANDLOCK_RESTRICT, rules, 0)


def _libc(name: str, *args: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in args)
    if (result := getattr(ctypes.CDLL(None, use_errno=True), name)(*words)) < 0:
        raise OSError(ctypes.get_errno(), name)
    return result
