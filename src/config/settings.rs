//! Every setting of an adapter, in one table, and how dat.conf and the environment override its
//! defaults. `docs/settings.md` is checked against the table, and `man 7 datrail` is made from it.

use super::{
    Entry, Mistake, parse_number,
    qos::{CLASSES, MapEntries, Qos, QosMap},
};
use std::{env, ops::RangeInclusive, time::Duration};

const PREFIX: &str = "DATRAIL_";
/// The `DATRAIL_` variables that hold for the whole process, and so are not in the table.
const PROCESS_VARIABLES: [&str; 3] = ["LOG", "IA", "ALLOCATOR"];

pub(super) type Complain<'a> = &'a mut dyn FnMut(Mistake);

/// The values that a setting admits.
pub(super) trait Domain<T> {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<T>;
    fn describe(&self) -> String;
}

/// A number outside the range is clamped: old job scripts must keep working.
impl Domain<u32> for RangeInclusive<u32> {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<u32> {
        let number = parse_number(text)?;
        let clamped = number.clamp((*self.start()).into(), (*self.end()).into());
        if clamped != number {
            complain(Mistake::Clamped { number, range: self.describe(), used: clamped });
        }
        clamped.try_into().ok()
    }

    fn describe(&self) -> String {
        format!("{} to {}", self.start(), self.end())
    }
}

struct Millis(RangeInclusive<u32>);

impl Domain<Duration> for Millis {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<Duration> {
        Some(Duration::from_millis(self.0.parse(text, complain)?.into()))
    }

    fn describe(&self) -> String {
        format!("{} ms", self.0.describe())
    }
}

struct Micros(RangeInclusive<u32>);

impl Domain<Duration> for Micros {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<Duration> {
        Some(Duration::from_micros(self.0.parse(text, complain)?.into()))
    }

    fn describe(&self) -> String {
        format!("{} µs", self.0.describe())
    }
}

impl<T: Copy, const N: usize> Domain<T> for [(&str, T); N] {
    fn parse(&self, text: &str, _: Complain<'_>) -> Option<T> {
        let known = self.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        known.map(|(_, value)| *value)
    }

    fn describe(&self) -> String {
        self.map(|(word, _)| word).join(", ")
    }
}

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

/// A value of the inner domain, or `auto`.
struct Automatic<Inner>(Inner);

impl<T, Inner: Domain<T>> Domain<Option<T>> for Automatic<Inner> {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<Option<T>> {
        if text.trim().eq_ignore_ascii_case("auto") {
            Some(None)
        } else {
            self.0.parse(text, complain).map(Some)
        }
    }

    fn describe(&self) -> String {
        format!("auto, {}", self.0.describe())
    }
}

struct Name;

impl Domain<String> for Name {
    fn parse(&self, text: &str, _: Complain<'_>) -> Option<String> {
        Some(text.trim().to_owned())
    }

    fn describe(&self) -> String {
        "a name".to_owned()
    }
}

struct Names;

impl Domain<Vec<String>> for Names {
    fn parse(&self, text: &str, _: Complain<'_>) -> Option<Vec<String>> {
        Some(
            text.split(',')
                .map(str::trim)
                .filter(|name| !name.is_empty())
                .map(String::from)
                .collect(),
        )
    }

    fn describe(&self) -> String {
        "names with commas between".to_owned()
    }
}

/// One row of the table of settings.
pub struct Row {
    pub name: &'static str,
    pub default: &'static str,
    pub stock_variable: Option<&'static str>,
    pub meaning: &'static str,
    /// Describes the values that the setting admits.
    pub range: fn() -> String,
    store: fn(&mut Settings, &str, Complain<'_>) -> Option<()>,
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
            store: |settings, text, complain| {
                settings.$name = Domain::<$type>::parse(&$domain, text, complain)?;
                Some(())
            },
        },)*];
    };
}

const HOUR_MS: u32 = 3_600_000;

settings! {
    /// Whether the adapter uses its netdev's IPv4 or IPv6 address. `any` prefers IPv4.
    ip_version: IpVersion = "any"
        in [("any", IpVersion::Any), ("4", IpVersion::V4), ("6", IpVersion::V6)], None;
    /// Which connections use [several paths](multipath.md): those that pass a flag, all, or none.
    multipath: Multipath = "flag"
        in [("flag", Multipath::Flag), ("always", Multipath::Always), ("off", Multipath::Off)], None;
    /// The rails besides the adapter's own, each a netdev, an address or `device:port`. By default, [the ports that are up](multipath.md#rails).
    rails: Vec<String> = "" in Names, None;
    /// Whether a connection makes its further paths [when it needs them](multipath.md#lazy-connections) or at once. `auto` is `eager` if the program passes a flag, and otherwise `lazy`.
    extra_paths: ExtraPaths = "auto"
        in [("auto", ExtraPaths::Auto), ("lazy", ExtraPaths::Lazy), ("eager", ExtraPaths::Eager)], None;
    /// How long a lazy connection keeps further paths that it no longer needs.
    idle_timeout: Duration = "30000" in Millis(1..=HOUR_MS), None;
    /// Whether each connection that this side makes has its primary path on the best rail, or they [take the rails in turn](multipath.md#spreading-small-messages).
    primary: Primary = "best" in [("best", Primary::Best), ("spread", Primary::Spread)], None;
    /// About the longest that a path may go without an acknowledgement. A busy one fails over [much sooner](multipath.md#how-soon-it-fails-over), in a time that is in proportion to this.
    path_timeout: Duration = "600" in Millis(50..=HOUR_MS), None;
    /// How long a connection waits for a path that it needs. `auto` is [longer than a plain connection waits](multipath.md#how-long-it-waits).
    reconnect_timeout: Option<Duration> = "auto" in Automatic(Millis(1..=HOUR_MS)), None;
    /// The longest that a rail which fails again and again is [kept out](multipath.md#slow-and-faulty-rails).
    demotion_limit: Duration = "60000" in Millis(1..=HOUR_MS), None;
    /// Whether paths get work by their measured speeds, or all count as equally fast.
    scheduling: Scheduling = "measured"
        in [("measured", Scheduling::Measured), ("equal", Scheduling::Equal)], None;
    /// How long an RDMA port may be down before the connections that have no other path break.
    port_timeout: Duration = "10000" in Millis(1..=HOUR_MS), None;
    /// Sends and RDMA writes of up to this many bytes are posted inline, which copies them. On the socket manager the default is 200.
    max_inline: u32 = "64" in 0..=1024, Some("DAPL_MAX_INLINE");
    /// The longest that `dat_evd_wait` polls before it sleeps. 0 sleeps at once.
    wait_spin: Duration = "50" in Micros(0..=10_000), None;
    /// How many of a device's completion vectors the CQs are spread over. 0 means all.
    completion_vectors: u32 = "0" in 0..=65_535, None;
    /// How long a post waits for room in a send queue that is full of requests whose completions are suppressed.
    slot_wait: Duration = "1000" in Millis(0..=HOUR_MS), None;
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
    address_timeout: Duration = "4000" in Millis(1..=HOUR_MS), Some("DAPL_CM_ARP_TIMEOUT_MS");
    /// How many attempts are made to resolve the peer's address. Only a timeout leads to another.
    address_attempts: u32 = "15" in 1..=1000, Some("DAPL_CM_ARP_RETRY_COUNT");
    /// How long one attempt of rdma_cm to resolve the route may take.
    route_timeout: Duration = "4000" in Millis(1..=HOUR_MS), Some("DAPL_CM_ROUTE_TIMEOUT_MS");
    /// How many attempts are made to resolve the route. Only a timeout leads to another.
    route_attempts: u32 = "15" in 1..=1000, Some("DAPL_CM_ROUTE_RETRY_COUNT");
    /// How long a connect keeps trying while nothing listens. Many servers listen late.
    listener_wait: Duration = "500" in Millis(0..=HOUR_MS), None;
    /// On TCP and the socket manager, how long a peer may neither answer nor take data before its connection breaks.
    peer_timeout: Duration = "30000" in Millis(1000..=HOUR_MS), None;
    /// How long a graceful disconnect waits when no request completes.
    drain_timeout: Duration = "10000" in Millis(1..=HOUR_MS), None;
    /// Whether `UNSIGNALLED` and `SOLICITED_WAIT` decide what [wakes a waiter](completions.md#waking).
    selective_wake: bool = "off" in [("on", true), ("off", false)], None;
    /// Whether the idle flags of `dat_ep_get_status` hold the numbers of outstanding posts, as in stock.
    status_counts: bool = "off" in [("on", true), ("off", false)], None;
    /// Whether the completion of an SRQ's receive has the SRQ in `ep_handle`, as in stock, and not the EP.
    srq_in_events: bool = "off" in [("on", true), ("off", false)], None;
    /// Whether [`datrail stat`](command.md#stat) can see the adapter.
    monitor: bool = "on" in [("on", true), ("off", false)], None;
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

fn environment() -> Vec<(String, String)> {
    env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect()
}

impl Settings {
    /// The defaults, overridden by the last field of a dat.conf line, then by stock's `DAPL_`
    /// variables, then by the `DATRAIL_` variables.
    pub fn of(entry: &Entry) -> Self {
        Self::check(Some(entry), Mistake::log)
    }

    /// The value of `reconnect_timeout`. Its default outlasts each timeout of a plain connection by
    /// the time that a path needs to be joined again.
    pub fn path_wait(&self) -> Duration {
        const REJOIN: Duration = Duration::from_secs(5);
        let retries = Duration::from_nanos(4096 << self.ack_timer) * (self.ack_retries + 1);
        self.reconnect_timeout
            .unwrap_or(retries.max(self.peer_timeout).max(self.port_timeout) + REJOIN)
    }

    /// As `of`, but passes each mistake to `complain` instead of logging it. With no entry, only
    /// the environment overrides the defaults.
    pub fn check(entry: Option<&Entry>, complain: impl FnMut(Mistake)) -> Self {
        let dat_conf_field = entry.map_or(String::new(), |entry| {
            format!("{} {}", entry.provider.description().defaults, entry.settings)
        });
        Self::from_sources(&dat_conf_field, &environment(), complain)
    }

    pub(super) fn from_sources(
        dat_conf_field: &str,
        variables: &[(String, String)],
        mut complain: impl FnMut(Mistake),
    ) -> Self {
        let defaults = SETTINGS.iter().map(|row| ("the defaults", row.name, row.default));
        let from_file = dat_conf_field.split_whitespace().map(|word| {
            let (name, value) = word.split_once('=').unwrap_or((word, ""));
            ("dat.conf", name, value)
        });
        let set = variables.iter().filter(|(_, value)| !value.trim().is_empty());
        let from_stock = set.clone().filter_map(|(variable, value)| {
            let row = SETTINGS.iter().find(|row| row.stock_variable == Some(variable))?;
            Some((variable.as_str(), row.name, value.as_str()))
        });
        let from_ours = set.filter_map(|(variable, value)| {
            let (prefix, name) = variable.split_at_checked(PREFIX.len())?;
            let is_for_the_process = prefix == PREFIX && PROCESS_VARIABLES.contains(&name);
            (prefix.eq_ignore_ascii_case(PREFIX) && !is_for_the_process).then_some((
                variable.as_str(),
                name,
                value.as_str(),
            ))
        });

        let mut settings = Self::default();
        for (source, name, value) in defaults.chain(from_file).chain(from_stock).chain(from_ours) {
            let Some(row) = SETTINGS.iter().find(|row| row.name.eq_ignore_ascii_case(name)) else {
                complain(Mistake::UnknownSetting { source: source.into(), name: name.into() });
                continue;
            };
            if (row.store)(&mut settings, value, &mut complain).is_none() {
                complain(Mistake::WrongValue {
                    source: source.into(),
                    name: row.name,
                    range: (row.range)(),
                    value: value.into(),
                });
            }
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(field: &str, variables: &[(&str, &str)]) -> (Settings, Vec<String>) {
        let variables: Vec<_> = variables.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        let mut complaints = Vec::new();
        (
            Settings::from_sources(field, &variables, |mistake| {
                complaints.push(mistake.to_string())
            }),
            complaints,
        )
    }

    #[test]
    fn later_sources_win() {
        let both = [("DATRAIL_MAX_INLINE", "0x10"), ("DAPL_MAX_INLINE", "040")];
        assert_eq!(load("", &[]).0.max_inline, 64);
        assert_eq!(load("Max_Inline=48", &[]).0.max_inline, 48);
        assert_eq!(load("max_inline=48", &both[1..]).0.max_inline, 32);
        assert_eq!(load("max_inline=48", &both).0.max_inline, 16);
    }

    #[test]
    fn settings_are_taken_as_people_save_them() {
        let clean = [
            ("DATRAIL_MULTIPATH", "always"),
            ("DATRAIL_RAILS", "ib0,ib1"),
            ("DATRAIL_QOS_MAP", "premium:96:5"),
            ("DAPL_IB_SL", "0xa"),
        ];
        let saved = [
            ("datrail_multipath", "ALWAYS\r"),
            ("DATRAIL_Rails", " ib0,\tib1,\r"),
            ("DATRAIL_QOS_MAP", "Premium:96:5\r"),
            ("DAPL_IB_SL", "\t0XA\r"),
            ("DATRAIL_TOS", "\r"),
        ];
        let (settings, complaints) = load("max_inline=8 qos=premium", &clean);
        assert!(settings.multipath == Multipath::Always && complaints.is_empty());
        assert_eq!(load("\tMAX_INLINE=8  Qos=Premium\r", &saved), (settings, complaints));
    }

    #[test]
    fn multipath_waits_longer_than_a_plain_connection_unless_told_otherwise() {
        let seconds = |field| load(field, &[]).0.path_wait().as_secs();
        assert_eq!(seconds(""), 39);
        assert_eq!(seconds("peer_timeout=100000"), 105);
        assert_eq!(seconds("peer_timeout=100000 reconnect_timeout=2000"), 2);
    }

    #[test]
    fn numbers_are_clamped() {
        let (settings, complaints) = load("tos=99999999999", &[]);
        assert_eq!(settings.tos, 255);
        assert_eq!(complaints, ["99999999999 is outside 0 to 255; using 255"]);
    }

    #[test]
    fn mistakes_are_named_and_change_nothing() {
        let (settings, complaints) =
            load("tos=high", &[("DATRAIL_MAXINLINE", "1"), ("DATRAIL_LOG", "1"), ("DAPL_X", "1")]);
        assert_eq!((settings, vec![]), load("", &[]));
        assert_eq!(
            complaints,
            [
                "dat.conf: tos takes 0 to 255, not \"high\"; ignored",
                "DATRAIL_MAXINLINE: there is no setting \"MAXINLINE\"; ignored"
            ]
        );
    }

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
