/* A sum tree whose nodes each have a cache line of children. A sum is always recomputed from its
 * children and never adjusted, so rounding errors do not build up. */
#pragma once

#include "../shared.h"

#define FAN_OUT 16
#define MOST_LEVELS 16

struct tree {
    size_t depth;
    float *levels[MOST_LEVELS]; /* the leaves first; the last level is one group */
    size_t sizes[MOST_LEVELS];
    bool has_holes; /* nodes that no leaf has been given under may have no memory */
};

/* Returns the number of nodes that it uses from `nodes` on. */
size_t tree_init(struct tree *tree, float *nodes, size_t leaves);

float tree_total(const struct tree *tree);

/* Recompute the sums above leaves that have changed. The second overwrites its list. */
void tree_refresh_range(struct tree *tree, size_t first, size_t end);
void tree_refresh_each(struct tree *tree, size_t *leaves, size_t count);

/* Sets to zero the sums of the groups of leaves in [first, end), without touching the leaves. */
void tree_clear_groups(struct tree *tree, size_t first, size_t end);

/* Finds the leaf at which the running sum reaches each of the `masses`, and overwrites those. They
 * are doubles, since a float has too few bits to tell the leaves of a large tree apart. */
void tree_find(const struct tree *tree, double *masses, size_t *leaves, size_t count);
