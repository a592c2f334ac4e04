/* Writing the next observations that no later row has: the pending ones of a lane's newest step,
 * and the finals in the log. Those that return false have found no room, or a damaged log. */
#pragma once

#include "appender.h"

/* Keeps the next observations of the piece's last step, for comparing with the following step. Call
 * it before the piece is committed. */
void remember_last_step(const struct storage *storage, struct comparison *comparison,
                        const struct addition *addition, const struct piece *piece);

/* Puts the final of `row` into the log. `addition` and `index` are as for `next_value`. */
bool write_final_obs(struct storage *storage, struct appender *appender,
                     const struct addition *addition, size_t index, struct row row);

/* Adds to the lane's count of the rows that have ROW_BREAKS. */
void count_breaks(struct lane *lane, size_t breaks);

/* Gives finals to those rows of the lane's last step that await a successor and are true in `envs`,
 * or to all if that is NULL. The rows are committed, so each gets its flag only once its final is
 * whole. Their block is locked meanwhile, and if it has been taken they need no finals. */
bool write_late_final_obs(struct storage *storage, struct appender *appender, const uint8_t *envs);

/* Nothing will follow from the last step, which may be a dead writer's. Stored once, its pending
 * next values become finals. */
bool settle_last_step(struct storage *storage, struct appender *appender, const uint8_t *envs);
