#ifndef RC_LINUX_RAM_H
#define RC_LINUX_RAM_H

#include <stddef.h>

/* The smallest free RAM of the machine and of each cgroup that contains the process. Reads /proc
 * and /sys under `root`. */
size_t rc_linux_free_ram_bytes(const char *root);

#endif
