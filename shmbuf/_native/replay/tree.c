#include "tree.h"

size_t tree_init(struct tree *tree, float *nodes, size_t leaves) {
    size_t used = 0;
    tree->depth = 0;
    do {
        size_t groups = (leaves + FAN_OUT - 1) / FAN_OUT;
        tree->levels[tree->depth] = nodes + used;
        tree->sizes[tree->depth++] = groups * FAN_OUT;
        used += groups * FAN_OUT;
        leaves = groups;
    } while (leaves > 1);
    return used;
}

static float sum_of(const float *group) {
    float quarters[4];
    for (int i = 0; i < 4; i++) {
        quarters[i] = (group[i] + group[i + 4]) + (group[i + 8] + group[i + 12]);
    }
    return (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
}

float tree_total(const struct tree *tree) {
    return sum_of(tree->levels[tree->depth - 1]);
}

/* The nodes are those of the level below `level`. */
static void refresh_from(struct tree *tree, size_t level, size_t first, size_t end) {
    for (; level < tree->depth; level++) {
        first /= FAN_OUT;
        end = (end + FAN_OUT - 1) / FAN_OUT;
        for (size_t node = first; node < end; node++) {
            tree->levels[level][node] = sum_of(tree->levels[level - 1] + node * FAN_OUT);
        }
    }
}

void tree_refresh_range(struct tree *tree, size_t first, size_t end) {
    refresh_from(tree, 1, first, end);
}

void tree_clear_groups(struct tree *tree, size_t first, size_t end) {
    if (tree->depth > 1 && first < end) {
        for (size_t group = first; group < end; group++) {
            tree->levels[1][group] = 0;
        }
        refresh_from(tree, 2, first, end);
    }
}

void tree_refresh_each(struct tree *tree, size_t *leaves, size_t count) {
    for (size_t level = 1; level < tree->depth; level++) {
        for (size_t i = 0; i < count; i++) {
            size_t node = leaves[i] /= FAN_OUT;
            tree->levels[level][node] = sum_of(tree->levels[level - 1] + node * FAN_OUT);
        }
        CRASH_POINT("tree.half_refreshed");
    }
}

/* Counts instead of branching, since which child it is cannot be predicted. */
static size_t child_at(const float *group, double *mass) {
    double before[FAN_OUT], sum = 0;
    size_t child = 0;
    for (size_t i = 0; i < FAN_OUT; i++) {
        before[i] = sum;
        sum += group[i];
        child += sum <= *mass;
    }
    if (child == FAN_OUT) { /* rounding carried the mass past the last child that has any */
        for (child--; child > 0 && !(group[child] > 0); child--) {
        }
    }
    *mass -= before[child];
    return child;
}

/* All searches go down one level together, so that their cache misses overlap. */
void tree_find(const struct tree *tree, double *masses, size_t *leaves, size_t count) {
    for (size_t i = 0; i < count; i++) {
        leaves[i] = 0;
    }
    for (size_t level = tree->depth; level-- > 0;) {
        for (size_t i = 0; i < count; i++) {
            size_t group = MIN(leaves[i] * FAN_OUT, tree->sizes[level] - FAN_OUT);
            leaves[i] = group + child_at(tree->levels[level] + group, &masses[i]);
            if (level > 0) {
                size_t below = MIN(leaves[i] * FAN_OUT, tree->sizes[level - 1] - FAN_OUT);
                __builtin_prefetch(tree->levels[level - 1] + below);
            }
        }
    }
}
