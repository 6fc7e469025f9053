// The second floor: the file operations that a create can't do without, with nothing parsed or decided.
// Usage: least lease|plain CONFIG BUNDLE STORE COPIES. Both folders are empty, and STORE lies beside a lock and a ledger.
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RECORD = 400 };

static char buffer[16384];

static int must(long result) {
    if (result < 0) {
        perror("least");
        exit(1);
    }
    return (int)result;
}

static int get(int folder, const char *name) {
    int file = must(openat(folder, name, O_RDONLY));
    int length = must(read(file, buffer, sizeof buffer));
    close(file);
    return length;
}

static void add(int folder, const char *name, int length) {
    int file = must(openat(folder, name, O_WRONLY | O_CREAT | O_APPEND, 0600));
    must(write(file, buffer, length));
    close(file);
}

static void replace(int folder, const char *name, int length) {
    add(folder, "draft", length);
    must(renameat2(folder, "draft", folder, name, RENAME_EXCHANGE));
    must(unlinkat(folder, "draft", 0));
}

// One change of the ledger, with the lease's record and its copy.
static void save(int store, int copies) {
    int lock = must(openat(store, "../lock", O_WRONLY));
    must(flock(lock, LOCK_EX));
    get(store, "../ledger");
    replace(store, "../ledger", RECORD);
    add(store, "record", RECORD);
    add(copies, "record", RECORD);
    close(lock);
}

int main(int count, char **args) {
    if (count != 6) return 2;
    char *runtime[] = {"/bin/true", NULL};
    int bundle = must(open(args[3], O_PATH | O_CLOEXEC));
    int store = must(open(args[4], O_PATH | O_CLOEXEC));
    get(AT_FDCWD, args[2]);
    get(AT_FDCWD, "/proc/self/stat");
    int spec = get(bundle, "config.json");
    add(store, "note", RECORD);
    if (strcmp(args[1], "plain") == 0) must(execv(runtime[0], runtime));

    int copies = must(open(args[5], O_PATH | O_CLOEXEC));
    save(store, copies);
    must(mkdirat(store, "lease", 0755));
    add(store, "lease/lease.json", RECORD);
    add(store, "lease/env", RECORD);
    add(store, "../history", RECORD);
    replace(bundle, "config.json", spec);

    pid_t child;
    if (posix_spawn(&child, runtime[0], NULL, NULL, runtime, environ) != 0) return 1;
    must(waitpid(child, NULL, 0));
    get(AT_FDCWD, "/proc/self/stat");
    get(AT_FDCWD, "/proc/self/cgroup");
    save(store, copies);
    return 0;
}
