/* What is known of each of PyTorch's operators: asked of recoup/_pytorch/operators.py once. */
#ifndef RECOUP_OPERATOR_H
#define RECOUP_OPERATOR_H

#include "ext/base/binding.h"

/* The same as recoup._pytorch.operators.Trait. */
enum operator_trait {
    IS_VIEW = 1,
    BUMPS_VERSION = 2, /* though it only changes how its first argument views memory */
    IS_REPEATABLE = 4,
    IS_DECLARED = 8, /* known to be repeatable, so trusted inside an autograd.Function too */
    MAY_DRAW = 16,
    LEAVES_BLANK = 32,
    TAKES_DTYPE = 64,
    IS_FACTORY = 128,       /* it takes no tensor */
    ADOPTS_MEMORY = 256,    /* its argument was made outside the dispatcher, perhaps by numpy */
    OVERWRITES = 512,       /* what it writes does not depend on what was there */
    USES_ATOMICS = 1024,    /* on a GPU, so that its bits differ from one run to the next */
    IS_FUNCTION = 2048,     /* a whole autograd.Function */
    LEAVES_PADDING = 4096,  /* in its result, which it never writes */
    WRITES_EARLY = 8192,    /* to an argument, perhaps before it allocates */
    SEEDS_BACKWARD = 16384, /* `backward()` calls it on the loss, just before the engine starts */
};

typedef struct operator_info {
    PyObject *key;                 /* the argument of operator_of */
    PyObject *function, *callable; /* the operator, and the fastest way to call it */
    PyObject *written_keywords;    /* a frozenset */
    uint64_t name;
    uint64_t written;    /* a bit for each positional argument */
    uint64_t statistics; /* a bit for each running statistic, only updated if `training` is true */
    int training;        /* the position of the `training` argument */
    int sized_by, along; /* for its FLOPs: an argument, and a dimension of that */
    unsigned traits;
    recoup_op_kind kind;
    bool is_stale;
    struct operator_info *next;
} operator_info;

/* `key` is an operator, or a string that names one. The result lives as long as the process.
 * NULL, with an exception set, on an error. */
const operator_info *operator_of(PyObject *key);

static inline bool is_collective(const operator_info *info) {
    return info->kind == RECOUP_OP_COLLECTIVE || info->kind == RECOUP_OP_REDUCE_SCATTER;
}

static inline bool has_bit(uint64_t mask, Py_ssize_t position) {
    return position >= 0 && position < 64 && ((mask >> position) & 1U);
}

#endif
