"""A kept arena as one string of bytes, and back. An anonymous one's segment follows its file."""

import ctypes
import os
import struct
import zlib
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.shmat.restype = ctypes.c_void_p
_ANONYMOUS = struct.Struct("<iiQQ")  # at byte 64: the segment's key, id, IPC namespace and size
_CREATE_NEW = 0o3600


def _is_anonymous(image):
    return image[52] == 1


def _attached(segment_id):
    return ctypes.c_void_p(_LIBC.shmat(segment_id, None, 0))


def image_of(path):
    image = Path(path).read_bytes()
    if _is_anonymous(image):
        _, segment_id, _, size = _ANONYMOUS.unpack_from(image, 64)
        image += ctypes.string_at(address := _attached(segment_id), size)
        _LIBC.shmdt(address)
    return image


def put_back(image, path):
    (file_bytes,) = struct.unpack_from("<Q", image, 16)
    file, segment = bytearray(image[:file_bytes]), image[file_bytes:]
    if _is_anonymous(image):
        key = 1 + int.from_bytes(os.urandom(3))
        segment_id = _LIBC.shmget(key, ctypes.c_size_t(len(segment)), _CREATE_NEW)
        assert segment_id >= 0, os.strerror(ctypes.get_errno())
        ctypes.memmove(address := _attached(segment_id), segment, len(segment))
        _LIBC.shmdt(address)
        boot = zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes())
        namespace = boot << 32 | os.stat("/proc/self/ns/ipc").st_ino
        _ANONYMOUS.pack_into(file, 64, key, segment_id, namespace, len(segment))
        (length,) = struct.unpack_from("<I", file, 48)
        struct.pack_into("<I", file, 60, zlib.crc32(file[:60] + file[64 : 64 + length]))
    Path(path).touch(0o600)
    Path(path).write_bytes(file)
