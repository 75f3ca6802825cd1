/* The fat binaries that the build has compiled from the files in kernels/. */
#ifndef COMM_DEVICE_KERNEL_IMAGES_H
#define COMM_DEVICE_KERNEL_IMAGES_H

enum { MAX_KERNEL_FILES = 32 };

struct kernel_image {
    const char *name; /* of the file, without ".cu" */
    const char *bytes;
};

extern const struct kernel_image kernel_images[];
extern const int kernel_image_count;

#endif
