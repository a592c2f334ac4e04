/* Writing rows to a lane. */
#pragma once

#include "appender.h"

/* Goes on from row `*added`, and counts there the rows that it commits. NO_ROOM if the log cannot
 * grow. After DISK_BEHIND or DISK_FAILED, call it again once the owner has made room. */
enum outcome append_rows(struct storage *storage, struct appender *appender,
                         const struct addition *addition, size_t *added);

/* Marks a break in time after the last step. Stored once, its rows keep their next observations, in
 * the envs that are true in `with_next`, or in all if that is NULL. After NO_ROOM or DISK_BEHIND
 * they stay pending, and the next add tries again. */
enum outcome append_break(struct storage *storage, struct appender *appender,
                          const uint8_t *with_next);
