/* Hooks PyTorch's CPU allocator. linux/ and windows/ each have an implementation. */
#ifndef RECOUP_REDIRECT_H
#define RECOUP_REDIRECT_H

#include <stdbool.h>
#include <stddef.h>

enum { MOST_ALLOCATOR_SYMBOLS = 4 };

/* An allocation may throw, so `before_allocation` must not leave a lock held. */
typedef struct heap_watcher {
    void (*before_allocation)(size_t bytes);
    void (*after_allocation)(void *data, size_t bytes);
    void (*before_release)(void *data);
} heap_watcher;

/* `names` are ALLOCATOR_SYMBOLS of recoup/_pytorch/names.py. False if they cannot be hooked. */
bool redirect_allocator(void *library, const char *const *names, const heap_watcher *watcher);

#endif
