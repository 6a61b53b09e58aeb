// The drive that recoup's files lie on. They are those without a name, and it reads and writes them
// with `preadv` and `pwritev`. Only a hollow run models the drive.
#include "calls.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <unistd.h>

namespace {

constexpr double USUAL_RATE = 3e9;
constexpr size_t SPARSE_BYTES = 16384;

bool is_modelled(int file) {
    struct stat about = {};
    return standin::value_limit() != SIZE_MAX && fstat(file, &about) == 0 &&
           S_ISREG(about.st_mode) && !about.st_nlink;
}

// The drive does one thing at a time, reading or writing. Threads come here in their real order,
// not in that of their modelled times, so a transfer takes the first gap that is long enough.
void occupy(size_t bytes, const char *counter) {
    LOCKED;
    static auto &busy = *new std::map<double, double>; // the start of each stretch, by its end
    double seconds = double(bytes) / setting("STANDIN_DRIVE_RATE", USUAL_RATE);
    double start = m.own_now();
    for (auto next = busy.upper_bound(start); next != busy.end() && next->second < start + seconds;)
        start = (next++)->first;
    auto before = busy.extract(start);
    busy[start + seconds] = before ? before.mapped() : start;
    m.counters[counter] += double(bytes);
    m.pay(start + seconds - m.now());
    worker_seconds = start + seconds;
}

bool is_zero(const char *bytes, size_t count) {
    return !*bytes && memcmp(bytes, bytes + 1, count - 1) == 0;
}

// The last byte is allocated first, which makes the file longer but never shorter.
bool make_hole(int file, off_t offset, off_t bytes) {
    return fallocate(file, 0, offset + bytes - 1, 1) == 0 &&
           fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) == 0;
}

// A staging buffer keeps what a small tensor has left in it, so most writes are only nearly zero.
bool write_all_but_zeros(int file, const iovec *parts, int count, off_t offset) {
    for (int i = 0; i < count; offset += off_t(parts[i++].iov_len))
        for (size_t at = 0; at < parts[i].iov_len; at += SPARSE_BYTES) {
            const char *bytes = (const char *)parts[i].iov_base + at;
            size_t size = std::min(SPARSE_BYTES, parts[i].iov_len - at);
            if (!is_zero(bytes, size) &&
                pwrite(file, bytes, size, offset + off_t(at)) != ssize_t(size))
                return false;
        }
    return true;
}

size_t bytes_in(const iovec *parts, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += parts[i].iov_len;
    return bytes;
}

} // namespace

extern "C" {

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names

// Zeros become a hole, so that storages without contents take no real disk.
ssize_t pwritev(int file, const iovec *parts, int count, off_t offset) {
    if (is_modelled(file)) {
        size_t bytes = bytes_in(parts, count);
        occupy(bytes, "drive_bytes_written");
        if (make_hole(file, offset, off_t(bytes)) &&
            write_all_but_zeros(file, parts, count, offset))
            return ssize_t(bytes);
    }
    return syscall(SYS_pwritev, file, parts, count, offset, 0);
}

ssize_t preadv(int file, const iovec *parts, int count, off_t offset) {
    if (is_modelled(file)) {
        size_t bytes = bytes_in(parts, count);
        occupy(bytes, "drive_bytes_read");
        off_t end = offset + off_t(bytes), data = lseek(file, offset, SEEK_DATA);
        if (data >= end || (data < 0 && end <= lseek(file, 0, SEEK_END))) { // Quicker, for a hole.
            for (int i = 0; i < count; i++) memset(parts[i].iov_base, 0, parts[i].iov_len);
            return ssize_t(bytes);
        }
    }
    return syscall(SYS_preadv, file, parts, count, offset, 0);
}

int fstatvfs(int file, struct statvfs *about) noexcept {
    static auto *real = (decltype(&fstatvfs))dlsym(RTLD_NEXT, "fstatvfs");
    int status = real(file, about);
    double mib = setting("STANDIN_DRIVE_MIB", 0);
    if (!status && mib > 0 && is_modelled(file))
        about->f_bavail = size_t(mib) * MIB / about->f_frsize;
    return status;
}

// A worker times the drive with this.
int clock_gettime(clockid_t clock, timespec *time) noexcept {
    static auto *real = (decltype(&clock_gettime))dlsym(RTLD_NEXT, "clock_gettime");
    if (clock != CLOCK_MONOTONIC || !has_modelled_clock) return real(clock, time);
    time->tv_sec = time_t(worker_seconds);
    time->tv_nsec = long(1e9 * (worker_seconds - double(time->tv_sec)));
    return 0;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

} // extern "C"
