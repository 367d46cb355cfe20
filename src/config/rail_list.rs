//! The setting `rails`: names, shell patterns and subnets, each of which can also exclude.

use super::domain::{Complain, Domain, items};
use glob::Pattern;
use ipnet::IpNet;
use std::net::IpAddr;

/// One item of the list, without its `^`.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    pub text: String,
    kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
enum Kind {
    /// A netdev, an address or an RDMA port.
    Name,
    Pattern(Pattern),
    Subnet(IpNet),
}

impl Selector {
    fn parse(text: &str) -> Option<Self> {
        let kind = if text.contains('/') {
            Kind::Subnet(text.parse().ok()?)
        } else if text.contains(['*', '?', '[']) {
            Kind::Pattern(text.parse().ok()?)
        } else {
            Kind::Name
        };
        (!text.is_empty()).then(|| Self { text: text.to_owned(), kind })
    }

    /// Whether it is for one rail, which is then used whatever its state.
    pub fn is_name(&self) -> bool {
        self.kind == Kind::Name
    }

    /// Whether it is for a rail that has one of these names, or this address.
    pub fn matches(&self, names: &[impl AsRef<str>], address: Option<IpAddr>) -> bool {
        match &self.kind {
            Kind::Name => {
                names.iter().any(|name| name.as_ref() == self.text)
                    || address.is_some_and(|it| self.text.parse() == Ok(it))
            }
            Kind::Pattern(pattern) => names.iter().any(|name| pattern.matches(name.as_ref())),
            Kind::Subnet(subnet) => address.is_some_and(|it| subnet.contains(&it)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RailList {
    /// If this is empty, the rails are chosen by default.
    pub wanted: Vec<Selector>,
    pub excluded: Vec<Selector>,
}

impl RailList {
    /// Whether the list wants a rail that has these names and this address.
    pub fn has(&self, names: &[String], address: IpAddr) -> bool {
        let matches = |selector: &Selector| selector.matches(names, Some(address));
        self.wanted.iter().any(matches) && !self.excluded.iter().any(matches)
    }
}

pub(super) struct Selectors;

impl Domain<RailList> for Selectors {
    fn parse(&self, text: &str, _: Complain<'_>) -> Option<RailList> {
        let mut list = RailList::default();
        for item in items(text) {
            match item.strip_prefix('^') {
                Some(rest) => list.excluded.push(Selector::parse(rest)?),
                None => list.wanted.push(Selector::parse(item)?),
            }
        }
        Some(list)
    }

    fn describe(&self) -> String {
        "names, patterns and subnets, with commas or spaces between".to_owned()
    }

    fn show(&self, RailList { wanted, excluded }: &RailList) -> String {
        let excluded = excluded.iter().map(|it| format!("^{}", it.text));
        wanted.iter().map(|it| it.text.clone()).chain(excluded).collect::<Vec<_>>().join(",")
    }
}
