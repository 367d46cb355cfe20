//! Every setting of an adapter, in one table. `docs/settings.md` is checked against the table, and
//! `man 7 datrail` is made from it.

use super::{
    domain::{Automatic, Complain, Domain, Name, ON_OR_OFF, Switch, Text, micros, millis},
    qos::{CLASSES, MapEntries, Qos, QosMap},
    rail_list::{RailList, Selectors},
};
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IpVersion {
    #[default]
    Any,
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Multipath {
    #[default]
    Flag,
    Always,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scheduling {
    #[default]
    Measured,
    Equal,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExtraPaths {
    #[default]
    Auto,
    Lazy,
    Eager,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Primary {
    #[default]
    Best,
    Spread,
}

/// One row of the table of settings.
pub struct Row {
    pub name: &'static str,
    pub default: &'static str,
    pub stock_variable: Option<&'static str>,
    pub meaning: &'static str,
    /// Describes the values that the setting admits.
    pub range: fn() -> String,
    pub(super) show: fn(&Settings) -> String,
    pub(super) store: fn(&mut Settings, &str, Complain<'_>) -> Option<()>,
}

macro_rules! settings {
    ($(
        #[doc = $meaning:literal]
        $name:ident: $type:ty = $default:literal in $domain:expr, $stock:expr;
    )*) => {
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Settings {
            $(#[doc = $meaning] pub $name: $type,)*
        }

        pub const SETTINGS: &[Row] = &[$(Row {
            name: stringify!($name),
            default: $default,
            stock_variable: $stock,
            meaning: $meaning,
            range: || Domain::<$type>::describe(&$domain),
            show: |settings| Domain::<$type>::show(&$domain, &settings.$name),
            store: |settings, text, complain| {
                settings.$name = Domain::<$type>::parse(&$domain, text, complain)?;
                Some(())
            },
        },)*];
    };
}

const HOUR_MS: u32 = 3_600_000;
const MULTIPATH: Switch<Multipath, [(&str, Multipath); 3]> = Switch {
    words: [("flag", Multipath::Flag), ("always", Multipath::Always), ("off", Multipath::Off)],
    on: Multipath::Always,
    off: Multipath::Off,
};

settings! {
    /// Whether the adapter uses its netdev's IPv4 or IPv6 address. `any` prefers IPv4.
    ip_version: IpVersion = "any"
        in [("any", IpVersion::Any), ("4", IpVersion::V4), ("6", IpVersion::V6)], None;
    /// Which connections use [several paths](multipath.md): those that pass a flag, all, or none.
    multipath: Multipath = "flag"
        in MULTIPATH, None;
    /// The [rails](multipath.md#rails) besides the adapter's own, as in `ib1`, `mlx5_1:1`, `ib[01]`, `192.0.2.0/24` or `^eth0`. By default, the ports that are up.
    rails: RailList = "" in Selectors, None;
    /// Rails that are used only [when all others are down](multipath.md#standby-rails), such as a management network.
    standby_rails: RailList = "" in Selectors, None;
    /// Whether a connection makes its further paths [when it needs them](multipath.md#lazy-connections) or at once. `auto` is `eager` if the program passes a flag, and otherwise `lazy`.
    extra_paths: ExtraPaths = "auto"
        in [("auto", ExtraPaths::Auto), ("lazy", ExtraPaths::Lazy), ("eager", ExtraPaths::Eager)], None;
    /// How long a lazy connection keeps further paths that it no longer needs.
    idle_timeout: Duration = "30000" in millis(1..=HOUR_MS), None;
    /// Whether each connection that this side makes has its primary path on the best rail, or they [take the rails in turn](multipath.md#spreading-small-messages).
    primary: Primary = "best" in [("best", Primary::Best), ("spread", Primary::Spread)], None;
    /// About the longest that a path may go without an acknowledgement. A busy one fails over [much sooner](multipath.md#how-soon-it-fails-over), in a time that is in proportion to this.
    path_timeout: Duration = "600" in millis(50..=HOUR_MS), None;
    /// How long a connection waits for a path that it needs. `auto` is [longer than a plain connection waits](multipath.md#how-long-it-waits).
    reconnect_timeout: Option<Duration> = "auto" in Automatic(millis(1..=HOUR_MS)), None;
    /// The longest that a rail which fails again and again is [kept out](multipath.md#slow-and-faulty-rails).
    demotion_limit: Duration = "60000" in millis(1..=HOUR_MS), None;
    /// Whether paths get work by their measured speeds, or all count as equally fast.
    scheduling: Scheduling = "measured"
        in [("measured", Scheduling::Measured), ("equal", Scheduling::Equal)], None;
    /// How long an RDMA port may be down before the connections that have no other path break.
    port_timeout: Duration = "10000" in millis(1..=HOUR_MS), None;
    /// Sends and RDMA writes of up to this many bytes are posted inline, which copies them. On the socket manager, and on the adapters of [DAT 1.2](dat1.md#adapters), the default is 200.
    max_inline: u32 = "64" in 0..=1024, Some("DAPL_MAX_INLINE");
    /// Whether RDMA adapters take as much [private data](dat1.md#private-data) as in DAT 1.2. On the adapters of that version, the default is `on`.
    long_private_data: bool = "off" in ON_OR_OFF, None;
    /// Whether a reject on rdma_cm that has no private data, as [stock 1.2's](dat1.md#peers), gives `PEER_REJECTED` and not `NON_PEER_REJECTED`. On 1.2's adapters, the default is `on`.
    empty_rejects: bool = "off" in ON_OR_OFF, None;
    /// The longest that `dat_evd_wait` polls before it sleeps. 0 sleeps at once.
    wait_spin: Duration = "50" in micros(0..=10_000), None;
    /// How many of a device's completion vectors the CQs are spread over. 0 means all.
    completion_vectors: u32 = "0" in 0..=65_535, None;
    /// How long a post waits for room in a send queue that is full of requests whose completions are suppressed.
    slot_wait: Duration = "1000" in millis(0..=HOUR_MS), None;
    /// Caps `max_dto_per_ep`. 0 leaves the device's limit.
    max_queue_depth: u32 = "0" in 0..=16_777_216, Some("DAPL_WR_MAX");
    /// Caps the MTU that `dat_ia_query` reports, and that the socket manager uses, in bytes.
    reported_mtu: u32 = "4096" in 256..=4096, Some("DAPL_IB_MTU");
    /// The [class](qos.md) of connections for which the program names none.
    qos: Qos = "best_effort" in CLASSES, None;
    /// Overrides the [default](qos.md) type-of-service byte, and optionally the service level, of each class that it names.
    qos_map: QosMap = "" in MapEntries, None;
    /// The type-of-service byte of best-effort connections that this side starts. 0 leaves the default.
    tos: u32 = "0" in 0..=255, Some("DAPL_CM_TOS");
    /// How long one attempt of rdma_cm to resolve the peer's address may take.
    address_timeout: Duration = "4000" in millis(1..=HOUR_MS), Some("DAPL_CM_ARP_TIMEOUT_MS");
    /// How many attempts are made to resolve the peer's address. Only a timeout leads to another.
    address_attempts: u32 = "15" in 1..=1000, Some("DAPL_CM_ARP_RETRY_COUNT");
    /// How long one attempt of rdma_cm to resolve the route may take.
    route_timeout: Duration = "4000" in millis(1..=HOUR_MS), Some("DAPL_CM_ROUTE_TIMEOUT_MS");
    /// How many attempts are made to resolve the route. Only a timeout leads to another.
    route_attempts: u32 = "15" in 1..=1000, Some("DAPL_CM_ROUTE_RETRY_COUNT");
    /// How long a connect keeps trying while nothing listens. Many servers listen late.
    listener_wait: Duration = "500" in millis(0..=HOUR_MS), None;
    /// On TCP and the socket manager, how long a peer may neither answer nor take data before its connection breaks.
    peer_timeout: Duration = "30000" in millis(1000..=HOUR_MS), None;
    /// How long a graceful disconnect waits when no request completes.
    drain_timeout: Duration = "10000" in millis(1..=HOUR_MS), None;
    /// Whether `UNSIGNALLED` and `SOLICITED_WAIT` decide what [wakes a waiter](completions.md#waking).
    selective_wake: bool = "off" in ON_OR_OFF, None;
    /// Whether the idle flags of `dat_ep_get_status` hold the numbers of outstanding posts, as in stock.
    status_counts: bool = "off" in ON_OR_OFF, None;
    /// Whether the completion of an SRQ's receive has the SRQ in `ep_handle`, as in stock, and not the EP.
    srq_in_events: bool = "off" in ON_OR_OFF, None;
    /// Whether [`datrail stat`](command.md#stat) can see the adapter.
    monitor: bool = "on" in ON_OR_OFF, None;
    /// The level of the [log](troubleshooting.md#the-log), or an `env_logger` filter. This and the next two hold for the whole process, and cannot be set in `dat.conf`.
    log: String = "" in Text, None;
    /// Where the log goes: `stderr`, `syslog`, or a path. If this is set, the level is `warn` by default.
    log_to: String = "" in Text, None;
    /// Whether a process logs the traffic of each rail when it ends.
    log_summary: bool = "off" in ON_OR_OFF, None;
    /// The netdev or IPv4 address for the handshakes of the [socket manager](adapters.md#the-socket-manager). This and the following settings apply to that manager only.
    socket_netdev: String = "" in Name, Some("DAPL_SCM_NETDEV");
    /// The index of the source GID in the port's GID table.
    gid_index: Option<u32> = "auto" in Automatic(0..=255), None;
    /// The partition key (P_Key). 0, or a key that the port lacks, means the port's first.
    partition_key: u32 = "0" in 0..=65_535, Some("DAPL_IB_PKEY");
    /// The service level (SL) of classes for which `qos_map` has none.
    service_level: u32 = "0" in 0..=15, Some("DAPL_IB_SL");
    /// 1 gives packets on InfiniBand a global route header (GRH), which they always have on RoCE.
    global_routing: u32 = "0" in 0..=1, Some("DAPL_GLOBAL_ROUTING");
    /// The hop limit in the GRH.
    hop_limit: u32 = "255" in 0..=255, Some("DAPL_HOP_LIMIT");
    /// The traffic class in the GRH, for connections whose type-of-service byte is 0.
    traffic_class: u32 = "0" in 0..=255, Some("DAPL_TCLASS");
    /// The QP's local ACK timeout: a packet is retransmitted after 4.096 µs times 2 to this power, or after the device's own ACK delay if that is longer.
    ack_timer: u32 = "20" in 0..=31, Some("DAPL_ACK_TIMER");
    /// How many times an unacknowledged packet is retransmitted.
    ack_retries: u32 = "7" in 0..=7, Some("DAPL_ACK_RETRY");
    /// How long a sender pauses after an RNR NAK, which says that no receive is posted, in the encoding of verbs. 12 is 0.64 ms.
    rnr_timer: u32 = "12" in 0..=31, Some("DAPL_RNR_TIMER");
    /// How many times a sender retries after an RNR NAK. 7 means for ever.
    rnr_retries: u32 = "7" in 0..=7, Some("DAPL_RNR_RETRY");
}

impl Settings {
    /// The value of `reconnect_timeout`. Its default outlasts each timeout of a plain connection by
    /// the time that a path needs to be joined again.
    pub fn path_wait(&self) -> Duration {
        const REJOIN: Duration = Duration::from_secs(5);
        let retries = Duration::from_nanos(4096 << self.ack_timer) * (self.ack_retries + 1);
        self.reconnect_timeout
            .unwrap_or(retries.max(self.peer_timeout).max(self.port_timeout) + REJOIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_this_table() {
        let mut table = String::from("|---|---|---|---|---|\n");
        for row in SETTINGS {
            let stock = row.stock_variable.map(|name| format!("`{name}`")).unwrap_or_default();
            let (name, default, range) = (row.name, row.default, (row.range)());
            table += &format!("| `{name}` | {default} | {range} | {stock} |{} |\n", row.meaning);
        }
        let manual = include_str!("../../docs/settings.md");
        assert!(manual.contains(&format!("{table}\n")), "docs/settings.md should hold:\n{table}");
    }
}
