/* Counts the bytes in CPU tensors, for which PyTorch keeps no statistics. */
#ifndef RECOUP_HEAP_H
#define RECOUP_HEAP_H

#include "recoup.h"

/* Each reader gets the peak since its own previous reading. */
typedef enum heap_reader { HEAP_FOR_ENGINE, HEAP_FOR_USER, HEAP_READERS } heap_reader;

recoup_memory heap_read(heap_reader reader);

/* False where readings are only samples of the C library's heap, and no alarm can ring. */
bool heap_is_counted(void);

/* A step begins on this thread. If another thread frees older memory, such as a finished
 * collective's buffer, the engine's reading does not fall, because that timing is unpredictable. */
void heap_begin_step(void);

/* Calls `ring` before the step's thread makes an allocation of `bytes` that would take the engine's
 * reading above `level_bytes`. `ring` may free and allocate tensors, or be NULL for no alarm. */
void heap_set_alarm(int64_t level_bytes, void (*ring)(void *context, size_t bytes), void *context);

#endif
