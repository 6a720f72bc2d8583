# Makes visits.rds: Rscript visits.R
visits <- list(
  stage = factor(c("high", "low", "medium", NA), c("low", "medium", "unused", "high")),
  pain = structure(c(2, 1, 9, -5), labels = c(none = 1, mild = 2, refused = 9), na_values = 9,
    na_range = c(-9, -1), class = c("haven_labelled_spss", "haven_labelled", "vctrs_vctr", "double")),
  count = structure(c(1L, NA, 3L, 4L), label = "A count", class = c("labelled", "integer")),
  smoker = c(TRUE, FALSE, NA, TRUE),
  day = as.Date("2024-01-31") + 0:3
)
saveRDS(structure(visits, row.names = 1:4, class = c("tbl_df", "tbl", "data.frame")), "visits.rds")
