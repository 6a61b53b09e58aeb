/* A weight is identified by its Parameter, since block swappers and FSDP change its storage. */
#ifndef RECOUP_WEIGHT_H
#define RECOUP_WEIGHT_H

#include "ext/tape/buffer.h"

/* A parameter as one call of a block found it. */
typedef struct weight {
    int references;
    PyObject *parameter, *device;
    PyObject *storage;   /* a weak reference */
    uint64_t storage_id; /* from dense_storage_id, or 0 */
    geometry layout;
    long long version;
    PyObject *checksum; /* or NULL */
    buffer *backup;     /* what replays read in its place, or NULL */
    bool is_small, is_replayed_from;
    bool is_gathered_briefly;  /* FSDP frees it after its own submodule, so no replay can read it */
    bool is_too_large_to_copy; /* and it is not worth copying, so its readers are never replayed */
    bool is_rebound_here;      /* it got this storage during the call */
    bool is_state;             /* the block itself gives it new values in each call */
} weight;

/* NULL, with an exception set, on an error. */
weight *weight_new(struct Call *call, PyObject *parameter, PyObject *weak_storage,
                   uint64_t storage_id);
weight *weight_share(weight *self);
void weight_release(weight *self);

/* Notes that a replay will read the weight. A small one such as a bias is copied: autograd does not
 * save a bias, so plain training allows a write to it before backward. */
int weight_note_replayed_from(struct Call *call, weight *self, bool is_matrix);
int weight_note_saved(struct Call *call, weight *self);
int weight_prepare_for_write(struct Call *call, weight *self);

/* At the end of a call, tells the block's own state from weights that a hook has brought. */
int weights_find_state(struct Call *call);

/* Both return the weight as forward had it, or raise. A NULL `view` means the parameter itself. */
PyObject *weight_for_ticket(struct Call *call, const weight *self, const geometry *view);
PyObject *weight_for_replay(struct Call *call, const weight *self, const geometry *view);

#endif
