//! The two pages that hold a rank's [`Doorbells`]. Neighbours map the first for reading only, so a stray write of theirs
//! can keep nobody from being woken.

use std::io;

use ringway_transport::{Access, Descriptor, Handle, Mapping, Region, Sharing};

use super::doorbell::Doorbells;
use crate::sync::atomic::AtomicU64;

/// Words that different threads write lie this far apart, since processors fetch cache lines in pairs.
pub(super) const APART_BYTES: usize = 128;

pub(super) struct Board {
    pages: [Region; 2],
    words_of_seats: usize,
    _mappings: [Box<dyn Mapping>; 2],
}

/// This rank's board, and the file that it passes to its neighbours.
pub(super) struct OwnBoard {
    board: Board,
    file: Box<dyn Descriptor>,
}

impl Board {
    pub(super) const SEATS: usize = 16 << 10;

    /// Maps a neighbour's.
    pub(super) fn map(sharing: &dyn Sharing, file: Handle, seats: usize) -> io::Result<Board> {
        Board::map_with(sharing, file, seats, Access::Read)
    }

    #[inline(always)]
    pub(super) fn doorbells(&self) -> Doorbells<'_> {
        let [own, common] = self.pages.map(|page| page.address().cast::<AtomicU64>());
        // SAFETY: the pages stay mapped, and the smallest holds all these words. Any bits make a word, and every access to
        // them is atomic.
        unsafe {
            Doorbells {
                for_eager: &*own,
                for_urgent: &*own.byte_add(APART_BYTES),
                urgent_news: &*common,
                active_seats: std::slice::from_raw_parts(common.byte_add(APART_BYTES), self.words_of_seats),
            }
        }
    }

    pub(super) fn len_bytes() -> usize {
        2 * rustix::param::page_size()
    }

    fn map_with(sharing: &dyn Sharing, file: Handle, seats: usize, first_page: Access) -> io::Result<Board> {
        assert!(seats <= Board::SEATS);
        let page_bytes = Board::len_bytes() as u64 / 2;
        let mappings = [
            sharing.map(file, 0..page_bytes, first_page)?,
            sharing.map(file, page_bytes..2 * page_bytes, Access::Write)?,
        ];
        let pages = mappings.each_ref().map(|mapping| mapping.memory());
        Ok(Board { pages, words_of_seats: seats.div_ceil(64), _mappings: mappings })
    }
}

impl OwnBoard {
    pub(super) fn new(sharing: &dyn Sharing, seats: usize) -> io::Result<OwnBoard> {
        let file = sharing.create(Board::len_bytes())?;
        Ok(OwnBoard { board: Board::map_with(sharing, file.handle(), seats, Access::Write)?, file })
    }

    #[inline(always)]
    pub(super) fn doorbells(&self) -> Doorbells<'_> {
        self.board.doorbells()
    }

    pub(super) fn file(&self) -> Handle {
        self.file.handle()
    }
}
