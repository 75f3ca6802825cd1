/* The COMM_* settings, read from the environment when a communicator is created. */
#ifndef COMM_BASE_SETTINGS_H
#define COMM_BASE_SETTINGS_H

#include "base/setting_values.h"
#include "comm.h"

/* What COMM_ALGO accepts. Each word stands for some rows of the table of algorithms. */
enum algorithm_family {
    ALGORITHM_AUTO,
    ALGORITHM_RING,
    ALGORITHM_TREE,
    ALGORITHM_DIRECT,
    ALGORITHM_HIERARCHICAL,
    ALGORITHM_CHAIN,
    ALGORITHM_NVLS
};
enum protocol { PROTOCOL_AUTO, PROTOCOL_LATENCY, PROTOCOL_BANDWIDTH };

/* Bits, so that a set of them says which are allowed. */
enum transport {
    TRANSPORT_P2P = 1,
    TRANSPORT_SHM = 2,
    TRANSPORT_TCP = 4,
    TRANSPORT_VERBS = 8,
    TRANSPORT_PLUGIN = 16,
    TRANSPORT_NETWORK = TRANSPORT_TCP | TRANSPORT_VERBS | TRANSPORT_PLUGIN
};

/* How far apart two GPUs may be and still use p2p. */
enum p2p_level { P2P_LEVEL_SWITCH, P2P_LEVEL_NVLINK, P2P_LEVEL_SOCKET, P2P_LEVEL_HOST };

/* The same for a GPU and a NIC that reaches its memory. */
enum nic_level { NIC_LEVEL_C2C, NIC_LEVEL_SWITCH, NIC_LEVEL_SOCKET, NIC_LEVEL_HOST };

/* Plain data. Empty text means unset, and a duration of zero means off. */
struct settings {
    int debug;                                 /* COMM_DEBUG: an enum log_level */
    int algorithm;                             /* COMM_ALGO */
    int protocol;                              /* COMM_PROTO */
    enum tristate nvls;                        /* COMM_NVLS */
    int transports;                            /* COMM_TRANSPORT */
    int p2p_level;                             /* COMM_P2P_LEVEL */
    int max_blocks;                            /* COMM_MAX_BLOCKS; 0 for no cap */
    bool reproducible;                         /* COMM_REPRODUCIBLE */
    bool check_nan;                            /* COMM_CHECK_NAN */
    int wire_type;                             /* COMM_WIRE_TYPE: a comm_wire_type_t */
    bool zero_copy;                            /* COMM_ZERO_COPY */
    bool merges_groups;                        /* COMM_MERGE_GROUPS */
    bool like_nccl;                            /* COMM_LIKE_NCCL */
    int64_t init_timeout_ms;                   /* COMM_INIT_TIMEOUT */
    int64_t stall_warning_ms;                  /* COMM_STALL_WARNING */
    int64_t timeout_ms;                        /* COMM_TIMEOUT */
    int64_t outage_limit_ms;                   /* COMM_OUTAGE_LIMIT */
    int64_t release_delay_ms;                  /* COMM_RELEASE_DELAY */
    char debug_file[SETTING_TEXT_BYTES];       /* COMM_DEBUG_FILE */
    char trace[SETTING_TEXT_BYTES];            /* COMM_TRACE */
    char id[SETTING_TEXT_BYTES];               /* COMM_ID */
    char secret[SETTING_TEXT_BYTES];           /* COMM_SECRET */
    char host_id[SETTING_TEXT_BYTES];          /* COMM_HOST_ID */
    char socket_ifname[SETTING_TEXT_BYTES];    /* COMM_SOCKET_IFNAME */
    int port_range[2];                         /* COMM_PORT_RANGE, inclusive; zeros for any */
    char ib_hca[SETTING_TEXT_BYTES];           /* COMM_IB_HCA */
    int ib_gid_index;                          /* COMM_IB_GID_INDEX; -1 for automatic */
    int ib_traffic_class;                      /* COMM_IB_TRAFFIC_CLASS; -1 for automatic */
    int ib_service_level;                      /* COMM_IB_SERVICE_LEVEL; -1 for automatic */
    int ib_partition_key;                      /* COMM_IB_PARTITION_KEY; -1 for the port's first */
    enum tristate gpu_direct;                  /* COMM_GPU_DIRECT */
    int gpu_direct_level;                      /* COMM_GPU_DIRECT_LEVEL: an enum nic_level */
    enum tristate pxn;                         /* COMM_PXN */
    enum tristate mnnvl;                       /* COMM_MNNVL */
    char transport_plugin[SETTING_TEXT_BYTES]; /* COMM_TRANSPORT_PLUGIN */
    char topo_file[SETTING_TEXT_BYTES];        /* COMM_TOPO_FILE */
    char plan_for[SETTING_TEXT_BYTES];         /* COMM_PLAN_FOR */
    char tuning_file[SETTING_TEXT_BYTES];      /* COMM_TUNING_FILE */
    const char *topo_variable;                 /* from which `topo_file` came */

    /* The network that the communicator must use, by NCCL's names: "Socket", "IB" or a plug-in's.
     * It is NCCL_NET, else the config's `network`, else empty. */
    char network[SETTING_TEXT_BYTES];
    /* The config's traffic class, or -1. Plug-ins are given it. Verbs takes it for whichever of
     * `ib_traffic_class` and `ib_service_level` the port's link layer uses, if that one is -1. */
    int traffic_class;

    /* Whether `reproducible` is on only because NCCL's variables ask for a fixed order. */
    bool infers_reproducible;

    /* Set once the ranks have agreed. */
    int denied_transports; /* within a host: those of `transports` that this rank does not allow */
    bool compares_bytes;   /* in collectives that only move data, and not types */
    const struct tuning *tuning; /* rank 0's, if it is for these ranks' devices; or NULL */
};

/* The environment, over NCCL's variables if they count, over comm_set_default's values, over the
 * built-in defaults. After an error the settings are still whole, with the default in place of each
 * bad value. */
comm_result_t settings_load(struct settings *settings);

/* Takes NCCL_TOPO_FILE unless a file is named already. settings_load has done so once. */
void settings_take_nccl_topo_file(struct settings *settings);

/* Lists those that differ from the built-in defaults, at the info level. */
void settings_log(const struct settings *settings, int rank);

/* What comm_set_default does. */
comm_result_t settings_set_default(const char *name, const char *value);

/* Every setting, and then a row with a NULL name. The manual is made from it too. */
extern const struct setting settings_table[];

/* Stores `text` in the setting's field, or fails with its name and what it accepts. */
comm_result_t settings_parse(struct settings *settings, const struct setting *setting,
                             const char *text);

const char *settings_protocol_name(enum protocol protocol);
const char *settings_transport_name(enum transport transport);

#endif
