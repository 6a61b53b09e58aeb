/* A Call is the PyTorch side of one tape: it maps storages to values, and keeps what a replay
 * needs. recoup/_tape/call.py derives from it, and adds all that is not on the hot path. */
#ifndef RECOUP_CALL_H
#define RECOUP_CALL_H

#include "ext/base/operator.h"
#include "ext/tape/checksum.h"
#include "ext/tape/weight.h"

/* One storage that the call has come across. */
typedef struct storage_info {
    PyObject *weak;
    uint64_t id;        /* from dense_storage_id, or 0 */
    weight *weight;     /* a reference, if the storage is a parameter's */
    PyObject *owner;    /* while recording: the block's parameter that had it when the call began */
    PyObject *argument; /* while recording: a reference to the first argument that views it */
    recoup_id value;    /* its current version, or RECOUP_NONE before its first use */
    long long version;  /* the highest version counter that the recorded writes explain */
    byte_range read;    /* the bytes that replays read; may be empty */
    bool is_argument, is_shared, is_made_here;
    bool has_many_owners; /* it is a flat buffer of parameters */
    bool is_rewritten;    /* its weight has been written to */
    bool is_cache;        /* it is large and outlives the call, which only overwrites parts */
    bool is_updated;      /* other than as a cache, as by `+=`, which a re-run would repeat */
    bool is_saved;        /* autograd has saved it for backward */
    bool is_adopted;      /* this call took its memory from an array, such as numpy's */
    bool is_exposed;      /* code that bypasses the dispatcher may write to it at any time */
} storage_info;

typedef struct value_info {
    int32_t storage; /* or RECOUP_NONE for the copy of a weight */
    int32_t result;  /* its place among its operation's results, or RECOUP_NONE if written */
    geometry view;
    PyObject *checksum;
    bool is_opaque, is_reusable;
    bool is_read;       /* by a replay or by backward, so its bytes matter */
    bool is_blank;      /* nothing has been seen to write to it yet */
    bool is_incomplete; /* parts of it may never be written */
    bool must_match;    /* its checksum is compared in any replay, verified or not */
} value_info;

/* A tensor as an operation or a ticket refers to it. */
typedef struct operand {
    PyObject *tensor; /* borrowed, and only while recording */
    geometry view;
    weight *weight; /* a reference; if NULL, `value` and `storage` identify the tensor */
    recoup_id value;
    int32_t storage;
    PyObject *keyword; /* a reference; if NULL, the tensor was passed at `position` */
    int32_t position;
    int32_t item; /* in a list, or RECOUP_NONE */
    bool is_written, needs_copy;
    /* NULL, or the `version_alias` field of the ticket that is being made. If the tape holds an
     * alias of the tensor, it stores a reference there, so the ticket need not make its own. */
    PyObject **version_alias;
} operand;

typedef RC_LIST(operand) operand_list;

typedef struct operation {
    const operator_info *info;
    PyObject *runner, *args, *kwargs; /* with None for each tensor; NULL if it is never replayed */
    PyObject *source_line;
    size_t first_operand, operand_count;
} operation;

typedef struct saved_info {
    geometry view;
    int32_t storage, leaf;
} saved_info;

typedef struct Call {
    PyObject_HEAD Ledger *ledger;
    recoup_tape *tape;         /* NULL once that is gone */
    PyObject *storage_numbers; /* weak reference -> index */
    PyObject *verdicts;        /* what audits have found, by position; None for no audit */
    PyObject
        *held_arguments; /* what `fall_back` needs; NULL if there is none, or no ticket is left */
    struct Ticket *tickets; /* a linked list of the live tickets, newest first */
    PyObject *observer;     /* is told of each new value, for reports; usually NULL */
    RC_LIST(storage_info) storages;
    RC_LIST(value_info) values;
    RC_LIST(operation) operations;
    RC_LIST(saved_info) saves;
    operand_list operands, arguments;
    RC_LIST(recoup_input) inputs;
    RC_LIST(recoup_output) outputs;
    uint64_t position; /* a hash of all that the call has done */
    long long backward_pass;
    int32_t leaf_count;
    long long saved_bytes;
    /* Indices among the saved tensors, or RECOUP_NONE. The first two are the last tensors that
     * require gradients, found only if `finds_last_saves`. The other two are passed to
     * `note_checked`. */
    int32_t last_save, previous_save, checked_save, other_checked_save;
    bool finds_last_saves;
    int32_t hold_count;  /* how often the engine has asked to hold a value */
    int32_t heavy_count; /* see reuse.h */
    PyObject *handed;    /* in a re-run: a borrowed dict, value -> tensor to reuse; else NULL */
    PyObject *guards[8]; /* context managers that the replays of one restore run under */
    size_t guard_count;
    bool is_compiled, is_rerunning, was_intercepted;
    int aside; /* while it is not 0, operations are the binding's own */
    bool is_recording, in_handler;
    bool wants_operations, may_rerun, retains, disagreed;
    bool is_host;      /* the CPU can read the device's memory without waiting */
    bool checks;       /* checksum what replays read from outside the block */
    bool checks_draws; /* check random draws from a generator that other threads can reach */
    bool checks_saves; /* checksum saved tensors, to catch unseen writes in forward */
    bool verifies, audits, knows_raw_writes, notes_saved, asks_about_weights;
    bool holds_many_checksums; /* one for every result, so they have to be small */
    bool falls_back;           /* all of its tickets will be served by `fall_back` */
    recoup_way planned_way, way;
    bool is_unwatched;  /* its operations are not run again if they run out of memory */
    bool changes_state; /* of a tensor that it has saved or has not made, or of a generator */
    bool writes_whole_argument, has_atomics;
    bool has_opaque, communicates, has_effects;
} Call;

static inline bool call_takes_operations(const Call *call) {
    return call->is_recording && call->wants_operations && !call->aside && !call->in_handler;
}

/* From here on nothing is recorded, and `fall_back` will serve all tickets. */
static inline void call_give_up_tape(Call *call) {
    call->falls_back = true;
    call->wants_operations = call->may_rerun = false;
}

/* The callable that replays the operator: its kernel or, if it draws random numbers this time, a
 * Python `Drawing`, which repeats the same draws. */
static inline PyObject *runner_of(Call *call, const operator_info *info, PyObject *args,
                                  PyObject *kwargs) {
    if (!(info->traits & MAY_DRAW)) return Py_NewRef(info->callable);
    return METHOD(call, runner_for, info->function, args, kwargs ? kwargs : Py_None);
}

void fill_in_call_callbacks(recoup_host *host);
bool call_replay(void *context, const recoup_replay *replay);
void call_end_replays(Call *call);

/* Runs an operation, and records it. `kwargs` may be NULL. */
PyObject *call_dispatch(Call *call, const operator_info *info, PyObject *args, PyObject *kwargs);

/* Records an autograd.Function as one operation. `forward()` runs it now, and returns three lists:
 * what the Function returned, what it saved, and the arguments that it wrote to. `runner(*tensors)`
 * replays it, and returns the first two lists joined. */
PyObject *call_function(Call *call, const operator_info *info, PyObject *forward, PyObject *runner,
                        PyObject *tensors, double flops_per_element);

/* Calls `function`, and sends its operations to `object`: a Call, a Python handler, or NULL. */
PyObject *intercept(PyObject *object, PyObject *function, PyObject *args, PyObject *kwargs);
int add_intercept_functions(PyObject *module);

PyObject *call_pack(PyObject *self, PyObject *tensor);

/* A ticket for an argument, which only `fall_back` uses; or None. */
PyObject *call_keep(PyObject *self, PyObject *tensor);

/* Gives each ticket its tensor from `leaves`, the list of all that a re-run has saved. */
PyObject *call_serve_from(PyObject *self, PyObject *leaves);

/* Whether a ticket holds a tensor of the same storage. */
PyObject *call_saves_storage_of(PyObject *self, PyObject *tensor);

/* The call has ended: frees what its tickets will not need in backward. */
void call_settle_tickets(Call *call);

/* Finds the tensor's storage or weight, and reads its geometry. Returns 1, or 0 for a tensor that
 * has no plain storage, or -1 on an error. */
int operand_read(Call *call, PyObject *tensor, operand *found);
void operand_clear(operand *self);
void operands_truncate(operand_list *list, size_t count);

/* Returns the storage's index, which is new if `*is_new`, or -1 with an exception set. */
int32_t storage_find(Call *call, PyObject *tensor, bool *is_new);
int storage_note_parameter(Call *call, int32_t storage, PyObject *parameter);
long long storage_bytes(const Call *call, PyObject *tensor);

/* Gives an operand the value that it reads, after looking for writes that went unseen. */
int operand_resolve(Call *call, operand *self, bool is_replayed_from);

/* Starts an opaque version of the operand's storage. */
int operand_overwrite(Call *call, operand *self, recoup_access access);

/* Notes that code which bypasses the dispatcher has the operand's memory, and may write to it. */
int operand_expose(Call *call, operand *self);

/* Makes the operand stand for a copy of only what it views. The copy is made if the value is
 * held. */
int operand_turn_into_copy(operand *self);

/* Notes that a replay may read what the operand views. */
void operand_note_read(Call *call, const operand *self);

int value_add(Call *call, recoup_id value, value_info info);

/* Tells the observer, if there is one. `function` is the operator that made the value, or None. */
int value_observe(Call *call, recoup_id value, PyObject *function, const geometry *view);

/* Raises the error that the call's `explain` makes of `what` and `details`, and returns -1.
 * Consumes `details`. */
int call_fail(Call *call, const char *what, PyObject *details);

#endif
