/* The CRC-32 of zlib, so that Python's standard library can verify it. Few systems' zlib uses the
 * processor's instructions for it, which are five to twenty times as fast. */
#pragma once

#include "../shared.h"

/* Goes on from `crc`, which is 0 at the start. */
uint32_t crc32_of(uint32_t crc, const void *bytes, size_t size);
