/* The operation that is being recorded: what dispatch.c and audit.c both work on. */
#ifndef RECOUP_DISPATCHED_H
#define RECOUP_DISPATCHED_H

#include "ext/tape/call.h"

/* The operation's operands are the last entries in the call's list of operands, from `first` on. */
typedef struct dispatched {
    Call *call;
    const operator_info *info;
    PyObject *args, *kwargs; /* `kwargs` may be NULL */
    size_t first;
    uint64_t skipped; /* positional arguments that a replay leaves out */
    bool replayable, in_function, must_match;
    recoup_id op;
    int32_t heavy_number; /* from reuse_number (reuse.h); may be RECOUP_NONE */
    PyObject *runner;
    PyObject *forward; /* for an autograd.Function: what performs it now; else NULL */
    double flops_per_element;
    Py_ssize_t returned_count; /* of a Function's results; the rest it has only saved */
    PyObject *key, *audited;   /* if it is being audited: its place, and the results' checksums */
    unsigned long long opaque; /* a bit for each output */
} dispatched;

static inline bool may_draw(const dispatched *p) {
    return p->replayable && !p->forward && p->runner != p->info->callable;
}

/* A Function may save memory that it never wrote, as FlashAttention does with its random state. */
static inline bool is_only_saved(const dispatched *p, const operand *output) {
    return p->forward && output->position >= p->returned_count;
}

/* A copy of the arguments, with None for what a replay leaves out. */
static inline PyObject *replay_arguments(const dispatched *p) {
    PyObject *args = PySequence_List(p->args);
    for (Py_ssize_t i = 0; args && p->skipped && i < PyList_Size(args); i++)
        if (has_bit(p->skipped, i)) PyList_SetItem(args, i, Py_NewRef(Py_None));
    return args;
}

#endif
