/* What compression needs of bytes: LZ4, which is loaded at run time, XOR, and a checksum. */
#pragma once

#include "../shared.h"

/* LZ4_compress_default and LZ4_decompress_safe. NULL until the library is loaded. */
typedef int lz4_function(const char *from, char *to, int size, int room);
extern lz4_function *lz4_compress, *lz4_decompress;

/* `to` may be `one`. */
void xor_bytes(char *to, const char *one, const char *other, size_t size);

/* Takes each byte of `value` that `earlier` has too, and otherwise that of `old`. */
void keep_steady_bytes(char *to, const char *value, const char *earlier, const char *old,
                       size_t size);

/* Against accidents only. It runs at the speed of a copy. */
uint32_t checksum(const char *bytes, size_t size);

/* Returns the checksum of the copy, which it sums while it waits for memory. */
__attribute__((nonnull)) uint32_t copy_with_checksum(char *to, const char *bytes, size_t size);
