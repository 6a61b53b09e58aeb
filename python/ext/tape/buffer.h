/* What the engine calls a buffer: a detached tensor that keeps a storage alive. */
#ifndef RECOUP_BUFFER_H
#define RECOUP_BUFFER_H

#include "ext/base/tensor.h"

struct Call;

typedef struct buffer {
    struct Call *call;
    PyObject *tensor;
    geometry view; /* the tensor's geometry; empty if not needed */
    long long version;
    int32_t storage;     /* its index in the call's storages; RECOUP_NONE if only recoup has it */
    PyObject *checksum;  /* of the bytes that replays read, while user code could write to them */
    bool has_been_asked; /* it has been checked for changes at least once */
    bool is_common;      /* other blocks have been given it too, so they may share one copy */
    bool is_lent;        /* its tensor is a ticket's version alias too, and has to be emptied */
} buffer;

/* Consumes `tensor`, which may be NULL after an error. `view` may be NULL. */
buffer *buffer_new(struct Call *call, PyObject *tensor, const geometry *view);
buffer *buffer_copy(const buffer *source);
void buffer_free(void *object);
PyObject *buffer_view(const buffer *source, const geometry *view);
PyObject *buffer_view_for_replay(const buffer *source, const geometry *view);

#endif
