//! What this process knows of other hosts' addresses, so that it can connect to one whose rail 0 is
//! dead. It learns them from earlier connections, and from the hint in an IA's address.

use crate::{
    memory::MAX_RAILS,
    runtime::{fork::PerProcess, rank, sync::Mutex},
};
use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    time::Instant,
};

/// The table starts afresh at this size, which is above that of any job.
const MAX_ADDRESSES: usize = 1 << 17;

#[derive(Clone, Default)]
pub struct Host {
    /// Addresses of its rails, the latest to be learnt first.
    pub addresses: Vec<IpAddr>,
    /// When a connect last succeeded at this very address, and when one last had to use another.
    pub last_direct: Option<Instant>,
    pub last_diverted: Option<Instant>,
}

/// Each host is there under each of its addresses. Valgrind would take a hash table, which outlives
/// the IAs, for a leak.
static HOSTS: PerProcess<Mutex<rank::Leaf, BTreeMap<IpAddr, Host>>> = PerProcess::new();

pub fn find(address: IpAddr) -> Option<Host> {
    HOSTS.get().lock().get(&address).cloned()
}

/// Notes that all of `addresses` are one host's. On the socket manager, rails may share one.
pub fn learn(addresses: &[IpAddr]) {
    let mut hosts = HOSTS.get().lock();
    if hosts.len() >= MAX_ADDRESSES {
        hosts.clear();
    }
    for (index, &address) in addresses.iter().enumerate().filter(|_| addresses.len() > 1) {
        let known = &mut hosts.entry(address).or_default().addresses;
        for (_, other) in addresses.iter().enumerate().filter(|&(other, _)| other != index).rev() {
            known.retain(|old| old != other);
            known.insert(0, *other);
        }
        known.truncate(MAX_RAILS);
    }
}

/// Notes that a connection to `address` has been made, there or at another of its host's.
pub fn note_reached(address: IpAddr, is_diverted: bool) {
    if let Some(host) = HOSTS.get().lock().get_mut(&address) {
        let now = Some(Instant::now());
        (host.last_direct, host.last_diverted) =
            if is_diverted { (None, now) } else { (now, None) };
    }
}

/// The `sin_zero` of an IA's address: a check value, and the address of its second rail.
pub fn hint(own: Ipv4Addr, second: Ipv4Addr) -> [u8; 8] {
    let check =
        (own.to_bits().rotate_left(13) ^ second.to_bits()).wrapping_mul(0x9E37_79B1) ^ 0x6472_616C;
    (u64::from(check) << 32 | u64::from(second.to_bits())).to_be_bytes()
}

/// Learns the second rail that `bytes` name, if they are a hint for `address`.
pub fn learn_from_hint(address: IpAddr, bytes: [u8; 8]) {
    let second = Ipv4Addr::from_bits(u64::from_be_bytes(bytes) as u32);
    if matches!(address, IpAddr::V4(own) if hint(own, second) == bytes) {
        learn(&[address, second.into()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_keeps_its_layout_and_holds_only_for_its_own_address() {
        let [own, second, other] = [1, 2, 3].map(|host| Ipv4Addr::new(192, 0, 2, host));
        let bytes = hint(own, second);
        assert_eq!(bytes, [158, 51, 108, 14, 192, 0, 2, 2]);
        for garbage in [bytes, [0; 8], [0xff; 8]] {
            learn_from_hint(other.into(), garbage);
        }
        assert!(find(other.into()).is_none());
        learn_from_hint(own.into(), bytes);
        assert_eq!(find(own.into()).unwrap().addresses, [second]);
    }
}
