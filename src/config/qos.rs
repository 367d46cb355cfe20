//! DAT's classes of service, and the traffic class and service level (SL) that each one's packets
//! get.

use super::{
    Settings,
    domain::{Complain, Domain, items},
    parse_number,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Qos {
    #[default]
    BestEffort,
    HighThroughput,
    LowLatency,
    Economy,
    Premium,
}

pub const CLASSES: [(&str, Qos); 5] = [
    ("best_effort", Qos::BestEffort),
    ("high_throughput", Qos::HighThroughput),
    ("low_latency", Qos::LowLatency),
    ("economy", Qos::Economy),
    ("premium", Qos::Premium),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrafficClass {
    /// IP's type-of-service byte, which is the traffic class of verbs.
    pub tos: u8,
    /// `None` keeps the SL that the kernel or the subnet manager chooses for `tos`.
    pub service_level: Option<u8>,
}

/// Each class's type-of-service byte, in the order of `CLASSES`: unmarked, and then the DSCPs AF11,
/// EF, CS1 and AF41.
const DEFAULT_TOS: [u8; CLASSES.len()] = [0, 40, 184, 32, 136];

/// The traffic class of each class of service, indexed by `Qos`.
pub type QosMap = [TrafficClass; CLASSES.len()];

/// The syntax of the setting `qos_map`.
pub(super) struct MapEntries;

impl Domain<QosMap> for MapEntries {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<QosMap> {
        let mut map = DEFAULT_TOS.map(|tos| TrafficClass { tos, service_level: None });
        let byte = |text| u8::try_from(parse_number(text)?).ok();
        for entry in items(text) {
            let (class, tos, service_level) = match entry.split(':').collect::<Vec<_>>()[..] {
                [class, tos] => (class, tos, None),
                [class, tos, level] => (class, tos, Some(byte(level).filter(|&level| level < 16)?)),
                _ => return None,
            };
            map[CLASSES.parse(class, complain)? as usize] =
                TrafficClass { tos: byte(tos)?, service_level };
        }
        Some(map)
    }

    fn describe(&self) -> String {
        "class:tos or class:tos:level, with commas between".to_owned()
    }

    fn show(&self, map: &QosMap) -> String {
        let entry =
            |((class, _), TrafficClass { tos, service_level }): (&(&str, Qos), &TrafficClass)| {
                format!(
                    "{class}:{tos}{}",
                    service_level.map(|it| format!(":{it}")).unwrap_or_default()
                )
            };
        CLASSES.iter().zip(map).map(entry).collect::<Vec<_>>().join(",")
    }
}

impl Settings {
    /// The traffic class of a connection that this side starts.
    pub fn traffic_class(&self, qos: Qos) -> TrafficClass {
        match self.qos_map[qos as usize] {
            traffic_class @ TrafficClass { tos: 0, .. } if qos == Qos::BestEffort => {
                TrafficClass { tos: self.tos as u8, ..traffic_class }
            }
            traffic_class => traffic_class,
        }
    }

    /// The traffic class of a connection that this side accepts. If the peer's request has the
    /// nonzero type of service `asked`, that holds for both directions. Otherwise the class `own`
    /// applies.
    pub fn traffic_class_to_answer(&self, asked: u8, own: Qos) -> TrafficClass {
        let same = self.qos_map.into_iter().find(|traffic_class| traffic_class.tos == asked);
        match asked {
            0 => self.qos_map[own as usize],
            tos => same.unwrap_or(TrafficClass { tos, service_level: None }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_changes_the_classes_that_it_names() {
        let map = MapEntries.parse("Premium:0x60:3, economy:8,", &mut drop).unwrap();
        assert_eq!(map.map(|traffic_class| traffic_class.tos), [0, 40, 184, 8, 0x60]);
        assert_eq!(
            map.map(|traffic_class| traffic_class.service_level),
            [None, None, None, None, Some(3)]
        );
        for wrong in ["premium", "gold:1", "premium:256", "premium:1:16", "premium:1:1:1"] {
            assert_eq!(MapEntries.parse(wrong, &mut drop), None, "{wrong}");
        }
    }
}
