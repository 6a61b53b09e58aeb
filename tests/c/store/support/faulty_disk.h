/* Stands between the disk tier and the calls of store/system.h, by the linker's --wrap. */
#ifndef TEST_FAULTY_DISK_H
#define TEST_FAULTY_DISK_H

#include "store/backend.h"

/* All zero is a healthy disk. Change it only while no transfer is in flight. */
typedef struct disk_faults {
    bool no_nameless_files, no_direct_io;
    int direct_error;          /* fails every transfer while direct I/O is on */
    int errors[RC_DIRECTIONS]; /* fail every transfer */
    int flush_error;
    bool interrupts;                  /* every second call fails with EINTR */
    size_t most_bytes;                /* that one call moves */
    bool drops_writes, stalls_writes; /* says it wrote everything, or nothing */
    size_t free_bytes;                /* a write past this offset fails with ENOSPC */
} disk_faults;

typedef struct disk_record {
    int descriptor; /* of the latest file */
    size_t calls[RC_DIRECTIONS];
    const void *first_data[RC_DIRECTIONS];
    bool took_signals[RC_DIRECTIONS];
} disk_record;

extern disk_faults faults;
extern disk_record seen;

/* While the disk is stuck, every transfer waits. */
void set_disk_stuck(bool stuck);

#endif
