//! Chooses the source GID for a connection from a port's GID table.

use std::net::{IpAddr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub value: [u8; 16],
    /// Whether packets from this GID can cross IP routers: it is RoCE v2, and not link-local.
    is_routable: bool,
    /// Whether it is of another address than the adapter's sockets have. A port has GIDs for each
    /// of its VLANs, and only the socket shows which of those networks the peer is on.
    is_of_other_address: bool,
}

impl Gid {
    pub fn new(index: u8, value: [u8; 16], is_v2: bool, socket_address: IpAddr) -> Self {
        Self {
            index,
            value,
            is_routable: is_v2 && family(value) != Family::LinkLocal,
            is_of_other_address: Ipv6Addr::from(value).to_canonical() != socket_address,
        }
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

/// A GID of the same family as `peer`, or else the port's first GID, which is the one that stock
/// uses.
pub fn plain(gids: &[Gid], peer: Option<[u8; 16]>) -> Option<Gid> {
    let is_like = |gid: &&Gid| peer.map(family) == Some(family(gid.value));
    gids.iter().filter(is_like).min_by_key(|gid| gid.is_of_other_address).or(gids.first()).copied()
}

/// A routable GID of the same family as `peer`. With no `peer`, IPv4 is preferred.
pub fn routable(gids: &[Gid], peer: Option<[u8; 16]>) -> Option<Gid> {
    let fits =
        |gid: &&Gid| gid.is_routable && peer.is_none_or(|peer| family(peer) == family(gid.value));
    gids.iter().filter(fits).min_by_key(|gid| (gid.is_of_other_address, family(gid.value))).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    const SOCKET: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 7, 1));

    #[test]
    fn the_gid_of_the_sockets_address_is_preferred_to_an_earlier_one() {
        let values = ["fe80::1", "::ffff:198.18.0.1", "::ffff:198.18.7.1", "::ffff:198.18.7.2"]
            .map(|text| text.parse::<Ipv6Addr>().unwrap().octets());
        let gids: Vec<_> =
            (0..3).map(|index| Gid::new(index, values[usize::from(index)], true, SOCKET)).collect();
        let peer = Some(values[3]);
        for chosen in [routable(&gids, None), routable(&gids, peer), plain(&gids, peer)] {
            assert_eq!(chosen, Some(gids[2]));
        }
        assert_eq!(plain(&gids, None), Some(gids[0]));
    }

    #[test]
    fn the_chosen_gid_is_of_the_same_family_as_the_peers() {
        let values = ["fe80::1", "2001:db8::1", "::ffff:198.18.0.1"]
            .map(|text| text.parse::<Ipv6Addr>().unwrap().octets());
        let [local, v6, v4] = values.map(Some);
        // Each address has two table entries: RoCE v1, then RoCE v2.
        let gids: Vec<_> = (0..6)
            .map(|index| Gid::new(index, values[usize::from(index / 2)], index % 2 == 1, SOCKET))
            .collect();
        let chosen = |choose: fn(&[Gid], _) -> Option<Gid>| {
            [None, local, v6, v4].map(|peer| choose(&gids, peer).map(|gid| gid.index))
        };
        assert_eq!(chosen(plain), [Some(0), Some(0), Some(2), Some(4)]);
        assert_eq!(chosen(routable), [Some(5), None, Some(3), Some(5)]);
    }
}
