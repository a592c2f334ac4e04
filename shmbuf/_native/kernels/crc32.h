/* The CRC-32 of zlib, so that Python's standard library can verify it. The function is that of the
 * zlib-ng package, which is loaded at run time. */
#pragma once

#include "../shared.h"

/* Goes on from `crc`, which is 0 at the start. */
typedef uint32_t crc32_function(uint32_t crc, const void *bytes, size_t size);

/* NULL until `require_crc32` in format/extents.py has been called. */
extern crc32_function *crc32_of;
