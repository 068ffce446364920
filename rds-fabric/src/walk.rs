//! The walk: breadth first from the local port, through every switch.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::time::SystemTime;

use crate::route::{Cables, ShortestPaths};
use crate::smp::{self, Data, NodeInfo, PortInfo};
use crate::{
    Attribute, End, Engine, Fabric, Guid, Link, Node, NodeType, Port, Query, QueryError, Route,
    Settings, Speed, Text, Unanswered, Wire,
};

/// How often questions that timed out are tried again by a different route.
const DETOURS: usize = 3;

/// How far a walk has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Nodes found.
    pub nodes: usize,
    /// Links found.
    pub links: usize,
    /// Questions still to be answered. Answers raise more.
    pub pending: usize,
    /// Questions given up on.
    pub unanswered: usize,
}

/// Why a walk found nothing.
#[derive(Debug, thiserror::Error)]
pub enum WalkError {
    /// The port failed.
    #[error("the local port failed")]
    Wire(#[from] io::Error),
    /// There is nowhere to start.
    #[error("the local adapter did not identify itself: {0}; if it has an M_Key, give --m-key")]
    Local(String),
}

/// Finds every node and link that `wire` reaches, calling `progress` after each answer.
pub fn walk(
    wire: impl Wire,
    settings: Settings,
    mut progress: impl FnMut(Progress),
) -> Result<Fabric, WalkError> {
    let mut engine = Engine::new(wire, settings);
    let mut walk = Walk::new(identify_local(&mut engine)?);
    walk.run(&mut engine, &mut progress)?;
    for _ in 0..DETOURS {
        walk.plan_detours();
        walk.run(&mut engine, &mut progress)?;
    }
    walk.plan_spare_ports();
    walk.run(&mut engine, &mut progress)?;
    Ok(walk.finish(&engine))
}

fn identify_local(engine: &mut Engine<impl Wire, Task>) -> Result<NodeInfo, WalkError> {
    let query = Query { route: Route::default(), attribute: Attribute::NodeInfo, port: 0 };
    engine
        .submit(query, Task { at: End { guid: Guid(0), port: 0 }, question: Question::Neighbour });
    let answer = engine.next_outcome()?.map_or(Err(QueryError::Timeout), |(_, _, answer)| answer);
    let data = answer.map_err(|error| WalkError::Local(error.to_string()))?;
    NodeInfo::parse(&data).map_err(WalkError::Local)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Question {
    /// Who is at the other end of this port's cable?
    Neighbour,
    Description,
    Port,
    /// An adapter's port that the walk did not come in by. It may be Ethernet, or another
    /// subnet's, so it is free not to answer.
    SparePort,
    Fdr10,
}

#[derive(Clone, Copy)]
struct Task {
    at: End,
    question: Question,
}

struct Failure {
    task: Task,
    query: Query,
    error: String,
    timed_out: bool,
}

#[derive(Clone, Default)]
struct FoundPort {
    guid: Option<Guid>,
    info: Option<PortInfo>,
    fdr10: bool,
}

struct Found {
    info: NodeInfo,
    route: Route,
    description: Text,
    /// By port number, so with a place for a switch's port 0.
    ports: Vec<FoundPort>,
}

impl Found {
    fn is_switch(&self) -> bool {
        self.info.kind == NodeType::Switch
    }

    fn port(&self, number: u8) -> Port {
        let found = &self.ports[usize::from(number)];
        let Some(info) = &found.info else {
            return Port { guid: found.guid, ..Port::unknown(number) };
        };
        // A switch keeps its LID and capabilities in port 0.
        let base = if self.is_switch() { self.ports[0].info.as_ref() } else { Some(info) };
        Port {
            number,
            guid: found.guid,
            lid: base.and_then(PortInfo::lid),
            state: info.state(),
            physical_state: info.physical_state(),
            width: info.width(),
            speed: if found.fdr10 { Some(Speed::Fdr10) } else { base.and_then(|b| info.speed(b)) },
        }
    }
}

struct Walk {
    origin: End,
    nodes: BTreeMap<Guid, Found>,
    cables: Cables,
    /// Tasks wait here rather than in the engine, because many become needless meanwhile.
    tasks: VecDeque<Task>,
    failures: Vec<Failure>,
    /// Timeouts by the node that was asked, which detours steer clear of.
    timeouts: HashMap<Guid, u64>,
}

impl Walk {
    fn new(local: NodeInfo) -> Self {
        let origin = End { guid: local.guid, port: local.arrival_port };
        let (nodes, cables, tasks, failures, timeouts) = Default::default();
        let mut walk = Self { origin, nodes, cables, tasks, failures, timeouts };
        walk.add_node(local, Route::default());
        walk
    }

    fn run(
        &mut self,
        engine: &mut Engine<impl Wire, Task>,
        progress: &mut impl FnMut(Progress),
    ) -> io::Result<()> {
        loop {
            while engine.has_room()
                && let Some(task) = self.tasks.pop_front()
            {
                self.submit(engine, task);
            }
            let Some((query, task, answer)) = engine.next_outcome()? else { return Ok(()) };
            match answer {
                Ok(data) => self.learn(task, query, &data),
                Err(_) if task.question == Question::SparePort => {}
                Err(QueryError::Refused(_)) if task.question == Question::Fdr10 => {}
                Err(error) => self.fail(task, query, error, error == QueryError::Timeout),
            }
            progress(Progress {
                nodes: self.nodes.len(),
                links: self.cables.len() / 2,
                pending: self.tasks.len() + engine.pending(),
                unanswered: self.failures.len(),
            });
        }
    }

    fn submit(&mut self, engine: &mut Engine<impl Wire, Task>, task: Task) {
        if self.is_needless(task) {
            return;
        }
        match self.query(task) {
            Some(query) => engine.submit(query, task),
            None => {
                let route = self.nodes[&task.at.guid].route.clone();
                let query = Query { route, attribute: Attribute::NodeInfo, port: 0 };
                self.fail(task, query, "further than the 63 hops of a directed route", false);
            }
        }
    }

    /// A cable that was crossed from its other end need not be crossed again.
    fn is_needless(&self, task: Task) -> bool {
        task.question == Question::Neighbour && self.cables.contains_key(&task.at)
    }

    fn query(&self, Task { at, question }: Task) -> Option<Query> {
        let node = &self.nodes[&at.guid];
        let (attribute, port) = match question {
            Question::Neighbour => {
                let route = node.route.then(at.port)?;
                return Some(Query { route, attribute: Attribute::NodeInfo, port: 0 });
            }
            Question::Description => (Attribute::NodeDescription, 0),
            Question::Port | Question::SparePort => (Attribute::PortInfo, at.port),
            Question::Fdr10 => (Attribute::MlnxExtPortInfo, at.port),
        };
        // An adapter's ports are separate agents, so each is asked through its own cable.
        let route = match self.cables.get(&at) {
            Some(peer) if !node.is_switch() && at != self.origin => {
                self.nodes[&peer.guid].route.then(peer.port)?
            }
            _ => node.route.clone(),
        };
        Some(Query { route, attribute, port })
    }

    fn fail(&mut self, task: Task, query: Query, error: impl ToString, timed_out: bool) {
        if timed_out && task.question != Question::Neighbour {
            *self.timeouts.entry(task.at.guid).or_default() += 1;
        }
        self.failures.push(Failure { task, query, error: error.to_string(), timed_out });
    }

    fn learn(&mut self, task: Task, query: Query, data: &Data) {
        let Task { at, question } = task;
        if question == Question::Neighbour {
            let met = NodeInfo::parse(data).and_then(|info| self.add_link(at, info, &query.route));
            return met.unwrap_or_else(|error| self.fail(task, query, error, false));
        }
        let Some(node) = self.nodes.get_mut(&at.guid) else { return };
        let port = &mut node.ports[usize::from(at.port)];
        match question {
            Question::Description => node.description = Text::from_field(data),
            Question::Fdr10 => port.fdr10 = smp::is_fdr10(data),
            _ => {
                port.info = Some(PortInfo(*data));
                if question == Question::Port && at.port != 0 {
                    self.follow(at, &PortInfo(*data));
                }
            }
        }
    }

    fn follow(&mut self, at: End, info: &PortInfo) {
        let node = &self.nodes[&at.guid];
        if info.has_link() && (node.is_switch() || at == self.origin) {
            self.tasks.push_back(Task { at, question: Question::Neighbour });
        }
        if smp::may_have_fdr10(node.info.vendor_id) && node.port(at.port).speed == Some(Speed::Qdr)
        {
            self.tasks.push_back(Task { at, question: Question::Fdr10 });
        }
    }

    /// Records that the cable from `from` leads to the node that `info` describes.
    fn add_link(&mut self, from: End, info: NodeInfo, route: &Route) -> Result<(), String> {
        let to = End { guid: info.guid, port: info.arrival_port };
        if to.port == 0 {
            return Err("it answered from port 0, which takes no cable".into());
        }
        let differs =
            |known: &Found| (known.info.kind, known.info.ports) != (info.kind, info.ports);
        let taken = |end, by| self.cables.get(&end).is_some_and(|peer| *peer != by);
        if self.nodes.get(&to.guid).is_some_and(differs) || taken(to, from) || taken(from, to) {
            return Err(format!(
                "{} port {} is in two places: two nodes share a GUID, or a cable just moved",
                to.guid, to.port
            ));
        }
        self.cables.insert(to, from);
        if self.cables.insert(from, to).is_none() {
            self.add_node(info, route.clone());
        }
        Ok(())
    }

    fn add_node(&mut self, info: NodeInfo, route: Route) {
        let NodeInfo { guid, port_guid, arrival_port, ports, .. } = info;
        let mut plan =
            |port, question| self.tasks.push_back(Task { at: End { guid, port }, question });
        let node = self.nodes.entry(guid).or_insert_with(|| {
            plan(0, Question::Description);
            if info.kind == NodeType::Switch {
                (0..=ports).for_each(|port| plan(port, Question::Port));
            }
            let ports = vec![FoundPort::default(); usize::from(ports) + 1];
            Found { info, route, description: Text::default(), ports }
        });
        if !node.is_switch() {
            node.ports[usize::from(arrival_port)].guid = Some(port_guid);
            plan(arrival_port, Question::Port);
        }
    }

    /// Routes around switches that lose packets, so that they do not hide what lies behind them.
    fn plan_detours(&mut self) {
        if !self.failures.iter().any(|failure| failure.timed_out) {
            return;
        }
        let transit_cost = |guid| {
            let timeouts = self.timeouts.get(&guid).copied().unwrap_or(0);
            self.nodes[&guid].is_switch().then_some(1 + 8 * timeouts)
        };
        let paths = ShortestPaths::new(self.origin, &self.cables, transit_cost);
        for (guid, node) in &mut self.nodes {
            let path = paths.to(*guid);
            let route = path.iter().try_fold(Route::default(), |route, hop| route.then(hop.0.port));
            if let Some(route) = route.filter(|_| !path.is_empty()) {
                node.route = route;
            }
        }
        for failure in std::mem::take(&mut self.failures) {
            if failure.timed_out && self.query(failure.task).is_some_and(|q| q != failure.query) {
                self.tasks.push_back(failure.task);
            } else {
                self.failures.push(failure);
            }
        }
    }

    fn plan_spare_ports(&mut self) {
        for (&guid, node) in self.nodes.iter().filter(|(_, node)| !node.is_switch()) {
            let spare =
                (1..=node.info.ports).filter(|&n| node.ports[usize::from(n)].guid.is_none());
            self.tasks.extend(
                spare.map(|port| Task { at: End { guid, port }, question: Question::SparePort }),
            );
        }
    }

    fn link(&self, a: End, b: End) -> Link {
        let [near, far] = [a, b].map(|end| self.nodes[&end.guid].port(end.port));
        // Only one end may have been able to say FDR10, which is why the higher speed counts.
        let speed = near.speed.max(far.speed);
        Link { a, b, state: near.state.min(far.state), width: near.width.or(far.width), speed }
    }

    fn finish(self, engine: &Engine<impl Wire, Task>) -> Fabric {
        let rank = |end: &End| (self.nodes[&end.guid].info.kind, *end);
        let once = self.cables.iter().filter(|(a, b)| rank(a) <= rank(b));
        let failures = self.failures.iter().filter(|failure| !self.is_needless(failure.task));
        let mut unanswered: Vec<_> = failures.map(Failure::report).collect();
        unanswered.sort();
        let node = |found: &Found| Node {
            guid: found.info.guid,
            kind: found.info.kind,
            description: found.description.clone(),
            vendor_id: found.info.vendor_id,
            device_id: found.info.device_id,
            ports: (1..=found.info.ports).map(|number| found.port(number)).collect(),
        };
        Fabric {
            format: Fabric::FORMAT,
            taken_at: Text::new(humantime::format_rfc3339_seconds(SystemTime::now())),
            origin: self.origin,
            complete: unanswered.is_empty(),
            nodes: self.nodes.values().map(node).collect(),
            links: once.map(|(a, b)| self.link(*a, *b)).collect(),
            unanswered,
            queries: engine.stats(),
        }
    }
}

impl Failure {
    fn report(&self) -> Unanswered {
        let Task { at, question } = self.task;
        Unanswered {
            guid: at.guid,
            port: (question != Question::Description).then_some(at.port),
            neighbour: question == Question::Neighbour,
            attribute: Text::new(self.query.attribute),
            route: Text::new(&self.query.route),
            error: Text::new(&self.error),
        }
    }
}

#[cfg(test)]
mod tests;
