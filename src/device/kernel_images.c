/* A wheel has this file alone in a shared library, so it must use nothing else of libcomm. */
#include "device/kernel_images.h"

/* This stands for the images in a build without them. Only a simulated driver accepts one. */
#ifndef KERNEL_PLACEHOLDER
#define KERNEL_PLACEHOLDER ""
#endif

#ifdef KERNEL_IMAGES
#define EMBED(name)                                                                                \
    __asm__(".pushsection .rodata\n.balign 64\n.hidden " #name "_image\n" #name "_image:\n"        \
            ".incbin \"" KERNEL_IMAGES "/" #name ".fatbin\"\n.popsection");                        \
    extern const char name##_image[] __attribute__((visibility("hidden")));
#else
#define EMBED(name) static const char name##_image[] = KERNEL_PLACEHOLDER;
#endif

/* The build defines this list from the names of the files in kernels/. */
FOR_EACH_KERNEL_FILE(EMBED)

#define ENTRY(name) {#name, name##_image},
const struct kernel_image kernel_images[] = {FOR_EACH_KERNEL_FILE(ENTRY)};

enum { COUNT = sizeof kernel_images / sizeof *kernel_images };
_Static_assert((int)COUNT <= (int)MAX_KERNEL_FILES, "raise MAX_KERNEL_FILES");
const int kernel_image_count = COUNT;
