/* Encoding consecutive steps of one lane for the disk: groups for N.rows (group.h), and an entry
 * for N.index (index_entry.h). One thread has the encoder, and for each extent it calls in turn:
 *
 *     extent_begin; extent_next_bytes until that gives none; extent_index_entry; extent_publish
 *
 * It may give an extent up at any point before the last, and begin again at any place. */
#pragma once

#include "../replay/locate.h"

struct extent_encoder;

/* Bytes that are the encoder's, and last until the same function is called again. */
struct encoded_bytes {
    const char *start;
    size_t size;
};

/* NULL without memory. */
struct extent_encoder *extent_encoder_new(struct storage *storage, uint32_t salt);
void extent_encoder_free(struct extent_encoder *encoder);

/* Takes whole steps from `start`, which is the lane's `written`, up to `stop` at most. Those rows
 * must be committed and final. It takes about `most_bytes` of them, but one step at least, and
 * returns the position after them. Their bytes will lie at that offset of that segment's N.rows. */
uint64_t extent_begin(struct extent_encoder *encoder, size_t lane, uint64_t start, uint64_t stop,
                      size_t most_bytes, uint64_t segment, uint64_t offset);

/* The next whole groups: about 512 KiB, or one large row, or nothing at the end. NO_MEMORY; CORRUPT
 * if the log in memory is damaged; NO_ROOM if the segment would exceed MOST_SEGMENT_BYTES. */
enum outcome extent_next_bytes(struct extent_encoder *encoder, struct encoded_bytes *bytes);

/* False without memory. */
bool extent_index_entry(struct extent_encoder *encoder, struct encoded_bytes *bytes);

/* Call it once the bytes are in N.rows, and before the lane's `written` moves past them. It gives
 * the rows their locations. */
void extent_publish(struct extent_encoder *encoder);
