// Loads each library that it is given the name of, and prints whose it is.
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        printf("%s%s", library ? (char *)dlsym(library, "whose") : "none", i + 1 < argc ? " " : "\n");
    }
}
