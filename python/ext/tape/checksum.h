/* Checksums notice what PyTorch's version counter misses: a write through `.data`, numpy or a
 * pointer, and a replay that gives other bytes. A CPU tensor's checksum is an integer. A GPU
 * tensor's is a small tensor, so that taking it does not wait for the device. */
#ifndef RECOUP_CHECKSUM_H
#define RECOUP_CHECKSUM_H

#include "ext/base/tensor.h"

struct Call;
struct operator_info;

/* A part of a storage. It is cut to the storage's size. */
typedef struct byte_range {
    long long from, until;
} byte_range;

#define WHOLE_STORAGE ((byte_range){0, LLONG_MAX})

byte_range range_of(const geometry *view);

/* Both return NULL, with an exception set, on an error. */
PyObject *checksum_of_range(struct Call *call, PyObject *tensor, byte_range range);
PyObject *checksum_of_elements(struct Call *call, PyObject *tensor);

/* Returns whether the checksums are equal, or -1. Consumes `found`, which is NULL after an error.
 * If `what` names an error, a comparison on a GPU may be deferred: the result is then 1, and the
 * end of backward raises that error if the checksums differ. */
int checksums_match(struct Call *call, PyObject *expected, PyObject *found, const char *what);

/* Returns `result`, which may be NULL. With `checks_saves`, first zeroes the result of an operator
 * such as `empty`, so that a replay gives the same bytes. */
PyObject *clear_if_blank(const struct Call *call, const struct operator_info *info,
                         PyObject *result);

#endif
