//! Chooses the source GID for a connection from a port's GID table.

use std::net::Ipv6Addr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub value: [u8; 16],
    /// Whether packets from this GID can cross IP routers: it is RoCE v2, and not link-local.
    is_routable: bool,
}

impl Gid {
    pub fn new(index: u8, value: [u8; 16], is_v2: bool) -> Self {
        Self { index, value, is_routable: is_v2 && family(value) != Family::LinkLocal }
    }
}

/// The kind of address in a GID, in order of preference.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    V4,
    V6,
    LinkLocal,
}

fn family(gid: [u8; 16]) -> Family {
    match Ipv6Addr::from(gid) {
        address if address.to_ipv4_mapped().is_some() => Family::V4,
        address if address.is_unicast_link_local() => Family::LinkLocal,
        _ => Family::V6,
    }
}

/// The first GID of the same family as `peer`, or else the port's first GID, which is the one that
/// stock uses.
pub fn plain(gids: &[Gid], peer: Option<[u8; 16]>) -> Option<Gid> {
    let is_like = |gid: &&Gid| peer.map(family) == Some(family(gid.value));
    gids.iter().find(is_like).or(gids.first()).copied()
}

/// A routable GID of the same family as `peer`. With no `peer`, IPv4 is preferred.
pub fn routable(gids: &[Gid], peer: Option<[u8; 16]>) -> Option<Gid> {
    let fits =
        |gid: &&Gid| gid.is_routable && peer.is_none_or(|peer| family(peer) == family(gid.value));
    gids.iter().filter(fits).min_by_key(|gid| family(gid.value)).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_gid_is_of_the_same_family_as_the_peers() {
        let values = ["fe80::1", "2001:db8::1", "::ffff:198.18.0.1"]
            .map(|text| text.parse::<Ipv6Addr>().unwrap().octets());
        let [local, v6, v4] = values.map(Some);
        // Each address has two table entries: RoCE v1, then RoCE v2.
        let gids: Vec<_> = (0..6)
            .map(|index| Gid::new(index, values[usize::from(index / 2)], index % 2 == 1))
            .collect();
        let chosen = |choose: fn(&[Gid], _) -> Option<Gid>| {
            [None, local, v6, v4].map(|peer| choose(&gids, peer).map(|gid| gid.index))
        };
        assert_eq!(chosen(plain), [Some(0), Some(0), Some(2), Some(4)]);
        assert_eq!(chosen(routable), [Some(5), None, Some(3), Some(5)]);
    }
}
