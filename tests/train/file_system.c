// Preloaded, this makes a local disk behave as a cluster's may. FILE_SYSTEM says how.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static int is(const char *kind) { return strcmp(getenv("FILE_SYSTEM"), kind) == 0; }

// Lustre's `localflock` gives a lock to everyone. NFS without its lock daemon gives none.
int flock(int file, int operation) {
    errno = ENOSYS;
    return is("localflock") ? 0 : -1;
}

int rename(const char *from, const char *to) {
    struct stat found;
    if (is("object store") && stat(from, &found) == 0 && S_ISDIR(found.st_mode)) {
        errno = EPERM;
        return -1;
    }
    int (*real)(const char *, const char *) = dlsym(RTLD_NEXT, "rename");
    return real(from, to);
}

// Here even a claim's file is everyone's, so only private names keep writers apart.
int open64(const char *path, int flags, int mode) {
    const int O_EXCL = 0200;
    int (*real)(const char *, int, int) = dlsym(RTLD_NEXT, "open64");
    return real(path, is("localflock") && strstr(path, ".claim") ? flags & ~O_EXCL : flags, mode);
}
