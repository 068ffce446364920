//! The rules that reserve ports for users and groups.

use std::fmt;
use std::ops::Range;

use nix::unistd::{Group, User};
use rds_proto::ports::FIRST_EPHEMERAL;
use toml::{Value, toml};

use super::kinds::{Kind, Problem, invalid, normalise, text};

/// The value of `ports.rules`. The rules are in order of their ports, and none overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortRules(Vec<Rule>);

/// Who may bind some ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub(crate) ports: PortRange,
    users: Vec<Account>,
    groups: Vec<Account>,
}

/// One port or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortRange {
    first: u16,
    last: u16,
}

/// A user or a group. Its name is looked up once, as the rule is read.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Account {
    id: u32,
    /// `None` if the rule gives the number.
    name: Option<String>,
}

impl PortRules {
    /// The rule that reserves `port`.
    pub(crate) fn covering(&self, port: u16) -> Option<&Rule> {
        let place = self.0.partition_point(|rule| rule.ports.last < port);
        self.0.get(place).filter(|rule| rule.ports.first <= port)
    }

    /// Every port that a bind to port 0 may get, once, beginning at a random one.
    pub(crate) fn ephemeral(&self, random: &mut fastrand::Rng) -> impl Iterator<Item = u16> {
        let count: usize = self.gaps().map(|gap| gap.len()).sum();
        let start = if count == 0 { 0 } else { random.u16(..count as u16).into() };
        let ports = || self.gaps().flatten();
        ports().skip(start).chain(ports().take(start)).map(|port| port as u16)
    }

    /// The ephemeral ports before, between and after the rules. Some ranges are empty.
    fn gaps(&self) -> impl Iterator<Item = Range<u32>> {
        let starts = self.0.iter().map(|rule| u32::from(rule.ports.last) + 1);
        let ends = self.0.iter().map(|rule| u32::from(rule.ports.first));
        let gaps = [0].into_iter().chain(starts).zip(ends.chain([1 << 16]));
        gaps.map(|(start, end)| start.max(FIRST_EPHEMERAL.into())..end)
    }

    /// A user's name, if a rule has it.
    pub(crate) fn user_name(&self, uid: u32) -> Option<&str> {
        let users = self.0.iter().flat_map(|rule| &rule.users);
        users.filter(|user| user.id == uid).find_map(|user| user.name.as_deref())
    }
}

impl Rule {
    /// Whether it lists the user, or one of the groups.
    pub(crate) fn allows(&self, uid: u32, mut groups: impl Iterator<Item = u32>) -> bool {
        let lists = |accounts: &[Account], id| accounts.iter().any(|account| account.id == id);
        lists(&self.users, uid) || groups.any(|gid| lists(&self.groups, gid))
    }

    pub(crate) fn has_groups(&self) -> bool {
        !self.groups.is_empty()
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { write!(f, "{first}") } else { write!(f, "{first}-{last}") }
    }
}

pub(super) fn port_rules() -> Kind<PortRules> {
    let Kind { accepts, read, write } = rule().list();
    let read = move |value: &Value| {
        // `set` passes on as a string what it cannot parse.
        if value.as_str().is_some_and(|text| !matches!(text.trim(), "" | "[]")) {
            return invalid(
                r#"expected TOML, with its quotes: [{ ports = "7000-7009", users = ["name"] }]"#,
            );
        }
        let mut rules = read(value).or_else(invalid)?;
        rules.sort_by_key(|rule| rule.ports.first);
        match rules.windows(2).find(|pair| pair[0].ports.last >= pair[1].ports.first) {
            Some([a, b]) => invalid(format!(
                "the rules for {} and {} overlap; a port can have only one",
                a.ports, b.ports
            )),
            _ => Ok(PortRules(rules)),
        }
    };
    Kind::new(&accepts, read, move |rules| write(&rules.0))
}

fn rule() -> Kind<Rule> {
    let read = |value: &Value| {
        let (mut ports, mut users, mut groups) = (None, None, None);
        for (key, value) in value.as_table().ok_or(Problem::WrongKind)? {
            let repeated = match normalise(key).as_str() {
                "ports" => ports.replace(port_range().read_part(value)?).is_some(),
                "users" => users.replace(user().list().read_part(value)?).is_some(),
                "groups" => groups.replace(group().list().read_part(value)?).is_some(),
                _ => {
                    return invalid(format!(
                        "unknown key `{key}`; use `ports`, `users` and `groups`"
                    ));
                }
            };
            if repeated {
                return invalid(format!("`{key}` is set twice"));
            }
        }
        let Some(ports) = ports else { return invalid("a rule needs `ports`") };
        if users.is_none() && groups.is_none() {
            return invalid("a rule needs `users` or `groups`; `users = []` allows nobody");
        }
        Ok(Rule { ports, users: users.unwrap_or_default(), groups: groups.unwrap_or_default() })
    };
    Kind::new("a table of ports, users and groups", read, |Rule { ports, users, groups }| {
        let (users, groups) = ((user().list().write)(users), (group().list().write)(groups));
        toml! { ports = (ports.to_string()) users = users groups = groups }
    })
}

fn port_range() -> Kind<PortRange> {
    Kind::parsed(r#"one port or one range, such as "7000-7009""#, |text| {
        let port = |text: &str| match u16::try_from(text.trim().parse::<i64>()?) {
            Ok(port @ 1..) => Ok(port),
            _ => invalid(format!("{} is no port; they go from 1 to 65535", text.trim())),
        };
        // Word processors and web pages turn the hyphen into a dash.
        let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
        let (first, last) = (port(first)?, port(last)?);
        if first > last {
            return invalid(format!("the range {text} is reversed; write {last}-{first}"));
        }
        Ok(PortRange { first, last })
    })
}

fn user() -> Kind<Account> {
    account("user", |name| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())))
}

fn group() -> Kind<Account> {
    account("group", |name| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw())))
}

fn account(noun: &'static str, look_up: fn(&str) -> nix::Result<Option<u32>>) -> Kind<Account> {
    let accepts = format!("a {noun}'s name or number");
    let word = text::<String>(&accepts);
    let read = move |value: &Value| {
        let name = word.read_part(value)?;
        if let Ok(number) = name.parse::<i64>() {
            // To the kernel, the largest number means none.
            return match u32::try_from(number) {
                Ok(id) if id != u32::MAX => Ok(Account { id, name: None }),
                _ => invalid(format!("a {noun}'s number is from 0 to {}", u32::MAX - 1)),
            };
        }
        match look_up(&name) {
            Ok(Some(id)) => Ok(Account { id, name: Some(name) }),
            Ok(None) => invalid(format!("there is no {noun} `{name}`")),
            Err(errno) => invalid(format!("cannot look up the {noun} `{name}`: {}", errno.desc())),
        }
    };
    Kind::new(&accepts, read, |Account { id, name }| {
        name.as_deref().map_or(Value::from(*id), Value::from)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserving(ranges: &[&str]) -> PortRules {
        let rules = ranges.iter().map(|&ports| Value::from(toml! { ports = ports users = [] }));
        (port_rules().read)(&Value::Array(rules.collect())).unwrap()
    }

    #[test]
    fn each_ephemeral_port_is_either_reserved_or_offered_once() {
        for (ranges, count) in [
            (&[][..], 64512),
            (&["1-1023"], 64512),
            (&["65535", "5-9", "1000-1024", "7000-7009", "7010"], 64499),
            (&["1-39999", "40001-65535"], 1),
            (&["1-65535"], 0),
        ] {
            let rules = reserving(ranges);
            let mut offered: Vec<_> = rules.ephemeral(&mut fastrand::Rng::with_seed(1)).collect();
            offered.sort_unstable();
            let free = (FIRST_EPHEMERAL..=u16::MAX).filter(|&port| rules.covering(port).is_none());
            assert!(offered.iter().copied().eq(free), "{ranges:?}");
            assert_eq!(offered.len(), count, "{ranges:?}");
        }
    }

    #[test]
    fn the_port_after_a_long_range_is_no_likelier_than_the_others() {
        let (rules, mut random) = (reserving(&["1-65525"]), fastrand::Rng::with_seed(1));
        let firsts = (0..1000).map(|_| rules.ephemeral(&mut random).next().unwrap());
        let count = firsts.filter(|&port| port == 65526).count();
        assert!((50..150).contains(&count), "{count}");
    }
}
