//! Runs the schedules of all ranks in one thread.

use std::collections::VecDeque;

use super::*;

pub(super) struct Member {
    algebra: Algebra,
    cursor: Cursor,
    memory: [Values; 3],
    running: VecDeque<(StepId, Step)>,
    sent_bytes: usize,
}

impl Member {
    pub(super) fn new(call: Call<'_>, algebra: Algebra, input: Values, output: Values) -> Self {
        let schedule = call.plan(&MINIATURE).unwrap();
        let scratch = vec![0xdead_beef; schedule.scratch_bytes() / 4];
        let (cursor, running) = (Cursor::new(schedule), VecDeque::new());
        Self { algebra, cursor, memory: [input, output, scratch], running, sent_bytes: 0 }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.cursor.is_idle()
    }

    pub(super) fn output(&self) -> &[u32] {
        &self.memory[Buffer::Output as usize]
    }

    pub(super) fn sent_bytes(&self) -> usize {
        self.sent_bytes
    }

    fn values(&mut self, span: Span) -> &mut [u32] {
        let unit_bytes = 4 * self.algebra.width();
        assert!(span.start.is_multiple_of(unit_bytes), "{span:?} splits an element");
        assert!(span.len.is_multiple_of(unit_bytes), "{span:?} splits an element");
        &mut self.memory[span.buffer as usize][span.start / 4..][..span.len / 4]
    }

    fn bytes(&mut self, span: Span) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.memory[span.buffer as usize])[span.start..][..span.len]
    }

    fn finish(&mut self, place: usize) {
        let (id, _) = self.running.remove(place).unwrap();
        self.cursor.handle_finished(id);
        self.start_steps();
    }

    pub(super) fn start_steps(&mut self) {
        self.running.extend(std::iter::from_fn(|| self.cursor.poll_step().map(|(id, &step)| (id, step))));
    }
}

/// Finishes one running step of `rank`, if it can finish now.
fn try_step(members: &mut [Member], rank: usize, place: usize) -> bool {
    let first =
        |member: &Member, wanted: &dyn Fn(&Step) -> bool| member.running.iter().position(|s| wanted(&s.1));
    match members[rank].running[place].1 {
        Step::Send { to, span } => {
            let oldest = first(&members[rank], &|step| matches!(*step, Step::Send { to: t, .. } if t == to));
            let receive =
                first(&members[to], &|step| matches!(*step, Step::Receive { from, .. } if from == rank));
            let Some(receive) = receive.filter(|_| oldest == Some(place)) else { return false };
            let Step::Receive { span: target, .. } = members[to].running[receive].1 else { unreachable!() };
            let payload = members[rank].bytes(span).to_vec();
            members[to].bytes(target).copy_from_slice(&payload);
            members[to].finish(receive);
            members[rank].sent_bytes += span.len;
        }
        Step::Copy { source, target } => {
            let source = members[rank].bytes(source).to_vec();
            members[rank].bytes(target).copy_from_slice(&source);
        }
        Step::Combine { source, target } => {
            let source = members[rank].values(source).to_vec();
            members[rank].algebra.combine(&source, members[rank].values(target));
        }
        Step::Receive { .. } | Step::AwaitReceives => return false,
    }
    members[rank].finish(place);
    true
}

/// Runs until nothing can finish.
pub(super) fn settle(members: &mut [Member], rng: &mut TestRng) {
    let mut progressed = true;
    while std::mem::take(&mut progressed) {
        let first = rng.next_u32() as usize;
        for rank in (0..members.len()).map(|nth| (first + nth) % members.len()).collect::<Vec<_>>() {
            let (count, offset) = (members[rank].running.len(), rng.next_u32() as usize);
            progressed |= (0..count).any(|nth| try_step(members, rank, (offset + nth) % count));
        }
    }
}
