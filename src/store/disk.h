/* The disk tier's parcel, and the porters that carry it between a device's memory and the file. */
#ifndef RC_DISK_H
#define RC_DISK_H

#include "base/error.h"
#include "store/file.h"
#include "store/worker.h"

typedef struct rc_disk_parcel {
    rc_parcel parcel;
    size_t filed_bytes; /* whole pages */
    rc_extents extents;
    void *porter_data;
    rc_job job;

    /* Written by a worker, and read once the job is done. */
    uint64_t checksum;
    recoup_status status;
    double seconds, cpu_seconds;
    char *message; /* of a failure, if there was memory for it */
} rc_disk_parcel;

/* The start of each kind's own porter. */
typedef struct rc_porter rc_porter;
struct rc_porter {
    size_t granule_bytes;
    bool shares_compute; /* the workers run on the processors that compute */

    /* On the caller's thread, before each transfer. Before a put it sets `filed_bytes`. */
    recoup_status (*prepare)(rc_porter *porter, rc_disk_parcel *parcel);
    /* On a worker: waits for the work that was queued before the transfer. May be NULL. */
    recoup_status (*await_span)(rc_porter *porter, rc_disk_parcel *parcel);
    /* On a worker: moves the bytes and chains the filed ones into `*checksum`. Whatever it returns,
     * nothing uses the span any more. */
    recoup_status (*carry)(rc_porter *porter, rc_file *file, rc_disk_parcel *parcel,
                           uint64_t *checksum);
    /* Frees `porter_data`, which may be NULL. */
    void (*discard)(rc_porter *porter, rc_disk_parcel *parcel);
    void (*destroy)(rc_porter *porter);
};

recoup_status rc_cpu_porter_new(rc_porter **porter);
recoup_status rc_cuda_porter_new(int device, rc_porter **porter);

#endif
